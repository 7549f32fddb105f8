"""The parts of `baton batch`."""
