"""Each request from its arrival to its end, and each model's core."""
