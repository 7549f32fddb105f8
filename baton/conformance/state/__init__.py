"""What the worker has declared, been ordered and reported, and the checks on each message."""
