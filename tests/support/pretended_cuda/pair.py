"""A pair starts both workers' threads before one imports torch, too late for the other's GPU."""

import importlib


def install():
    importlib.import_module("torch")
