"""What `baton demo` does, and how it looks."""
