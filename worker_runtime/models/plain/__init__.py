"""A step in torch's own operations. The GPU's kernels are checked against it."""
