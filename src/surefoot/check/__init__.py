"""What `surefoot check` looks at. None of it needs a database."""
