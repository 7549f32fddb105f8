"""What every API shares once its body is translated: the way to a worker, and the way back."""
