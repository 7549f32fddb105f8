"""Declares settings, and reads them from text and from YAML."""
