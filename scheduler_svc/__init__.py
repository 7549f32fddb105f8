"""The scheduler: `core` decides, `server` runs it live, and `sim` runs it on simulated time."""
