"""The fleet run: a real scheduler process among pretended workers and gateways."""
