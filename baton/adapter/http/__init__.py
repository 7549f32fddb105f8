"""HTTP to the server, and the ways in which it fails."""
