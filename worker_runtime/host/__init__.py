"""A worker's host memory, which holds swapped-out KV and the host cache."""
