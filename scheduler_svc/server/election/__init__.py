"""Several schedulers, of which the holder of a Kubernetes Lease serves and the others stand by."""
