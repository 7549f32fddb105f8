"""What `simulate`, `bench` and `profile` share: their workloads, progress and output."""
