"""Stubs generated from protos/baton/v1 by `make stubs`."""
