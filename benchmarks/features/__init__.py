"""Each feature beside the plain way of doing the same work, one call at a time."""
