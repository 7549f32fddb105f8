"""Baton's own forward pass, for Llama, Qwen2 and Qwen3."""
