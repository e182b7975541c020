# An app with a suite of its own, which tests/test_adopting.py runs in a copy.
collect_ignore = ["ordinary_app"]
