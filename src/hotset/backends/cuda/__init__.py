"""The backend for NVIDIA GPUs. Importing `gpus` or `layout` needs no CUDA package."""
