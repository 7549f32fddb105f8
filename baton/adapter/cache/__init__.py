"""Follows a server's KV events, and tells the scheduler which prefixes the server has cached."""
