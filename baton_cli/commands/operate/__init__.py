"""Commands that call a running scheduler."""
