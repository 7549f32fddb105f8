"""Commands that try Baton on this machine."""
