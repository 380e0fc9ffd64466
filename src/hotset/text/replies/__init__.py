"""Generated tokens as reasoning, answer text and tool calls."""
