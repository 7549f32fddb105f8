"""All that the core knows. Each part changes only through the methods of its owner."""
