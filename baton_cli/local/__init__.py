"""A whole cluster as child processes of this one, for `baton up` and `baton demo`."""
