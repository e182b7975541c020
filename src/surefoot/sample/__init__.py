"""Worklogs: a small service built on Surefoot's public API alone."""
