"""Engines, sessions and transactions, on PostgreSQL and SQLite.

Read `scope.py` first: it is the session that a handler is given. Then read `tracking.py`, which
follows each transaction and lets an idempotency record join its COMMIT. `database.py` makes the
engines, `runner.py` runs code on them, and `workers.py` tells whether another process is alive.
What differs between the two databases is behind `backend.py` and `connection.py`.

In this package, "own" means the library's own statements, tables and pools, and "given" means an
engine or a sessionmaker that the app passed in.
"""
