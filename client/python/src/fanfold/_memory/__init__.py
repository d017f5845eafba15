"""Arrays, memory that a server can map, and the reuse of memory."""
