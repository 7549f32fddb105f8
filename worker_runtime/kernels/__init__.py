"""Triton kernels. Only the GPU path imports them.

Triton compiles a kernel again when an integer argument becomes 1 or a multiple of 16, or when a
pointer's alignment changes. So sizes are constants of the model, a step's size is in the grid and
in its metadata, and an argument that does vary is marked as such. Start-up compiles all there is.

Every tensor is contiguous. Arithmetic is in float32, whatever is stored.
"""
