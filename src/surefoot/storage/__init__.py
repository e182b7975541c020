"""Engines, transactions, tables, counters and objects."""
