"""The plain baseline, which the times of steps are set beside."""
