"""What this machine has and allows."""
