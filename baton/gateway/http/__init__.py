"""What every HTTP API of the gateway shares: context, limits, errors and events."""
