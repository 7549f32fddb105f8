"""Copies cached blocks among the device, host memory and other workers."""
