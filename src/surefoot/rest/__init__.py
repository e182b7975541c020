"""The parts of the REST contract: the envelope, media types, ETags, PATCH, pages and batches."""
