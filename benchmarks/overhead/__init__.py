"""What it costs to have the scheduler in another process."""
