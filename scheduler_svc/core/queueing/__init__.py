"""Who is accepted (`intake`), and who starts next (`dispatch`, which calls `allocator`)."""
