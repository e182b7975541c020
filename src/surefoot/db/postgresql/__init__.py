"""PostgreSQL, directly or behind a pooler in transaction mode. Read `backend.py` first.

The library's tables are in the schema `surefoot`. Async engines use asyncpg if it understands the
URL, and all other engines use psycopg.
"""
