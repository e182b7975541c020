"""SQLite, in a file that several worker processes may share."""
