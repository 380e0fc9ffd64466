"""Speculation: drafters guess the next tokens, and a window verifies as many of them as are likely to pay."""
