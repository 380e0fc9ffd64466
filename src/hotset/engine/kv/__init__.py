"""The KV cache, recurrent state and the prefix cache over them."""
