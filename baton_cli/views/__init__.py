"""What `baton status`, `baton top` and `baton explain` show."""
