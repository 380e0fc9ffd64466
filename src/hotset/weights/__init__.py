"""Model files: reading, converting and fetching them."""
