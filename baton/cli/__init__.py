"""What every program of Baton's shares: flags, logs, errors, and how a service runs."""
