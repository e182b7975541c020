"""The stages of a request and the shape of a response, with no web framework."""
