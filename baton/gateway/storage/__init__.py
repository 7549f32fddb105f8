"""What outlives a request: the database, its tables, and the files that it holds."""
