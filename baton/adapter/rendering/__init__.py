"""Runs a chat as tokens, with vLLM's own template and parser, so that it can be resumed."""
