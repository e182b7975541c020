"""Surefoot beside bare FastAPI and the stack that it replaces: `python -m benchmarks --help`."""
