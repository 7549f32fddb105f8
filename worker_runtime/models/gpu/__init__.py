"""A step in Triton kernels and CUDA graphs."""
