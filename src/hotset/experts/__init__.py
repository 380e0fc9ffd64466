"""Pure policies: which experts stay on the card, and who computes a miss."""
