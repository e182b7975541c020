"""Long-running operations: durable, taken over when a worker dies, and committed once."""
