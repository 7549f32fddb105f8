"""Holds answers to their grammars, with llguidance and off the model's thread."""
