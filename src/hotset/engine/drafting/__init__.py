"""Speculative decoding: drafters guess the next tokens, and a step verifies those that are likely to pay."""
