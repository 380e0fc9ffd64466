"""Constrained decoding: schemas, patterns and tool calls as llguidance grammars."""
