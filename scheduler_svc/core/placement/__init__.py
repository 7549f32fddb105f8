"""Where a request runs: `filter` the workers, `score` those left, and `bind` it to the best."""
