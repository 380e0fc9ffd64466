"""The HTTP server, built on `LLM`."""
