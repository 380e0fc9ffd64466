"""Serving requests of any API: connections, access, limits, streaming and metrics."""
