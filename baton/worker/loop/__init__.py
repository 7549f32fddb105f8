"""What runs on the model's thread: it applies orders, and plans, runs and reports steps."""
