"""How commands print, and what `baton status`, `baton top` and `baton explain` show."""
