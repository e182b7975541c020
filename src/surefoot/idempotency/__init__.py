"""Running work once per key."""
