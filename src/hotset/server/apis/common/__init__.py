"""What the APIs share: the `Job`, sampling, answer formats, reasoning and tools."""
