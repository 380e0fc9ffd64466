"""Three ways to run a plan: in NumPy, on the CPU pool, and on an NVIDIA GPU."""
