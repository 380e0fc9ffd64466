"""Speculation: drafters guess the next tokens, and a batch verifies as many of them as are likely to pay."""
