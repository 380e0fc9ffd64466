"""Settings, the memory plan, the KV pool with its prefix cache, and the thread that runs rounds."""
