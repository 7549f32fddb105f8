"""What the Batches API promises, measured on real processes and the toy model."""
