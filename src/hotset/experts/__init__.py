"""Pure policies: which experts stay on the GPU, and who computes a miss."""
