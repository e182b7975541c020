"""Worklogs: a small sample service that uses only Surefoot's public API."""
