"""The pages for the person on call. They use only the public API of operations, keys and usage."""
