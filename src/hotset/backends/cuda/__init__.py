"""The backend for NVIDIA cards. Importing `cards` or `layout` needs no CUDA package."""
