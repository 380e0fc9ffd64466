"""A conversation as a prompt, by the model's chat template."""
