"""The building blocks that every other package uses. Nothing here imports a database or FastAPI.

Read `errors.py` first, as every failure is one of its codes, and then `settings.py`. `keyring.py`
derives the digests and encryption keys that stored data depends on. `blocking.py` and `portal.py`
let blocking code call the library's async code.
"""
