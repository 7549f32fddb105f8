"""Where a prefix comes from (`sources`, `loads`), and where it goes afterwards (`saves`)."""
