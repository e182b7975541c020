from tests.operations.conftest import stack

__all__ = ["stack"]
