"""Runs the real core on simulated time, with modelled workers, links and clients."""
