"""What travels: request bodies and their fields, JSON, server-sent events and errors."""
