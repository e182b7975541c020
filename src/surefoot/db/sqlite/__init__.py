"""SQLite, in a file that several worker processes may share. Read `backend.py` first.

Beside the app's `app.db`, the library keeps the side file `app.db-surefoot`, for what it must write
while a handler holds the app's write lock, and the folder `app.db-surefoot-workers`, with a lock
file for each worker.
"""
