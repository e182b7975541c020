"""Idempotency keys, rate limits and one REST contract for FastAPI.

The names below and `surefoot.testing` are the whole public surface. They load on first use, so
that the command line starts fast and plain Python never imports FastAPI.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from surefoot.caller import Caller as Caller
    from surefoot.errors import ApiError as ApiError
    from surefoot.errors import ConfigurationError as ConfigurationError
    from surefoot.errors import ErrorCode as ErrorCode
    from surefoot.facade import Surefoot as Surefoot
    from surefoot.operations.context import OperationContext as OperationContext
    from surefoot.operations.states import Accepted as Accepted
    from surefoot.pagination.batches import Batch as Batch
    from surefoot.pagination.ids import Ulid as Ulid
    from surefoot.pagination.ids import UlidType as UlidType
    from surefoot.pagination.ids import new_ulid as new_ulid
    from surefoot.ratelimit.algorithms import Algorithm as Algorithm
    from surefoot.ratelimit.direct import RateLimitStatus as RateLimitStatus
    from surefoot.ratelimit.limits import Limit as Limit
    from surefoot.storage.migrations import include_name as include_name
    from surefoot.web.conditional import IfMatch as IfMatch
    from surefoot.web.pages import CursorPage as CursorPage
    from surefoot.web.pages import CursorRequest as CursorRequest
    from surefoot.web.pages import Page as Page
    from surefoot.web.pages import PageRequest as PageRequest
    from surefoot.web.paging import Collection as Collection
    from surefoot.web.parameters import ApiVersion as ApiVersion
    from surefoot.web.parameters import DerivedKey as DerivedKey
    from surefoot.web.patching import apply_patch as apply_patch
    from surefoot.web.patching import patch_model as patch_model
    from surefoot.web.policy import policy as policy

_HOMES = {
    "Accepted": "operations.states",
    "Algorithm": "ratelimit.algorithms",
    "ApiError": "errors",
    "ApiVersion": "web.parameters",
    "Batch": "pagination.batches",
    "Caller": "caller",
    "Collection": "web.paging",
    "ConfigurationError": "errors",
    "CursorPage": "web.pages",
    "CursorRequest": "web.pages",
    "DerivedKey": "web.parameters",
    "ErrorCode": "errors",
    "IfMatch": "web.conditional",
    "Limit": "ratelimit.limits",
    "OperationContext": "operations.context",
    "Page": "web.pages",
    "PageRequest": "web.pages",
    "RateLimitStatus": "ratelimit.direct",
    "Surefoot": "facade",
    "Ulid": "pagination.ids",
    "UlidType": "pagination.ids",
    "apply_patch": "web.patching",
    "include_name": "storage.migrations",
    "new_ulid": "pagination.ids",
    "patch_model": "web.patching",
    "policy": "web.policy",
}

if not TYPE_CHECKING:
    __all__ = list(_HOMES)

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'surefoot' has no attribute {name!r}")
        return getattr(import_module(f"surefoot.{_HOMES[name]}"), name)
