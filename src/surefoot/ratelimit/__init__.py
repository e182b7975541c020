"""Counting requests and refusing those over a limit."""
