"""The web console for operators. It uses only the public API of operations, keys and usage."""
