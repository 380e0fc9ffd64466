"""What is NVIDIA's in the GPU backend. Only `driver` and `compiler` need the CUDA packages."""
