"""Reads a body of Chat Completions, Completions or Embeddings into what a scheduler takes."""
