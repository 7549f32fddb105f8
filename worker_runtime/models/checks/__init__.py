"""Tries fast paths, and says how each fared. Only `in_use` and `agreement` import torch."""
