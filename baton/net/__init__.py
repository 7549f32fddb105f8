"""Channels, listening sockets, TLS and keys: how Baton's processes reach each other."""
