"""The scheduler's account of the KV on each worker."""
