"""What is likely to happen, learned from what has. Nothing here knows of requests."""
