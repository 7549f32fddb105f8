"""Commands that measure a cluster, or check a worker."""
