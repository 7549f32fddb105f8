"""One class for each kind of worker: `stepped`, `server`, and an `engine`'s own requests."""
