"""Settings, loading, the KV cache with its prefix cache, and the thread that runs steps."""
