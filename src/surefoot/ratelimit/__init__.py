"""Rate limits, quotas and concurrency limits, counted exactly across all workers.

Read `accounts.py` first, for the terms, and then follow a request down:

- `admission.py` takes one request through every kind of limit that applies to it.
- `limiter.py` counts the request in one account, and allows or refuses it.
- `algorithms.py` says which counters a limit uses, and what their values mean.
- `meter.py` batches changes to the counter store, which is the database or Redis.

Nothing here knows HTTP. `web/counting.py` calls it for requests, and `direct.py` for plain Python.
"""
