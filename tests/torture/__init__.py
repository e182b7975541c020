"""Keyed transfers under injected faults, and a checker. Run it with `python -m tests.torture`."""
