"""PostgreSQL, directly or behind a pooler in transaction mode."""
