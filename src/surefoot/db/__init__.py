"""Engines, sessions and transactions, on PostgreSQL and SQLite."""
