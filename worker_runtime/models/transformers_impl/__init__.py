"""Runs transformers' own model code, with Baton's paged attention in its attention interface.

A pass gives the model all of its tokens as one row, each with its position. That is exact as long
as tokens meet only in attention, which `trace` and `comparison` make sure of at start-up.
"""
