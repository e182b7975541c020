"""Idempotency keys: work runs once for each key, and a retry gets the stored result.

Read `attempt.py` first, which follows one run of the work from start to end. An attempt commits a
claim on the key (`claims.py`) to keep duplicates out. The key's record (`records.py`) then commits
in the same transaction as the work's own rows. `decision.py` has the rules for when to run, wait,
replay or refuse.

`functions.py` is `run_once`, and `api.py` is `surefoot.keys`. Keyed HTTP requests use this package
from `surefoot.web`.
"""
