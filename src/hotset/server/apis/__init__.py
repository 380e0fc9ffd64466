"""Each API's requests as a `Job`, and the engine's events as that API's reply."""
