"""One request: its prompt, its sequence and its output."""
