"""Idempotency keys, rate limits and one REST contract for FastAPI.

The names below, `surefoot.client` and `surefoot.testing` are the whole public surface. They load
on first use, so that the command line starts fast and plain Python never imports FastAPI.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from surefoot.core.caller import Caller as Caller
    from surefoot.core.errors import ApiError as ApiError
    from surefoot.core.errors import ConfigurationError as ConfigurationError
    from surefoot.core.errors import ErrorCode as ErrorCode
    from surefoot.core.limits import Limit as Limit
    from surefoot.db.migrations import include_name as include_name
    from surefoot.facade import Surefoot as Surefoot
    from surefoot.fastapi.conditional import IfMatch as IfMatch
    from surefoot.fastapi.pages import CursorPage as CursorPage
    from surefoot.fastapi.pages import CursorRequest as CursorRequest
    from surefoot.fastapi.pages import Page as Page
    from surefoot.fastapi.pages import PageRequest as PageRequest
    from surefoot.fastapi.pages import UncountedPage as UncountedPage
    from surefoot.fastapi.paging import Collection as Collection
    from surefoot.fastapi.parameters import ApiVersion as ApiVersion
    from surefoot.fastapi.parameters import DerivedKey as DerivedKey
    from surefoot.fastapi.patching import apply_patch as apply_patch
    from surefoot.fastapi.patching import patch_model as patch_model
    from surefoot.fastapi.policy import policy as policy
    from surefoot.http.deprecation import Deprecation as Deprecation
    from surefoot.operations.context import OperationContext as OperationContext
    from surefoot.operations.states import Accepted as Accepted
    from surefoot.pagination.batches import Batch as Batch
    from surefoot.pagination.ids import Ulid as Ulid
    from surefoot.pagination.ids import UlidType as UlidType
    from surefoot.pagination.ids import new_ulid as new_ulid
    from surefoot.ratelimit.algorithms import Algorithm as Algorithm
    from surefoot.ratelimit.direct import RateLimitStatus as RateLimitStatus

_HOMES = {
    "Accepted": "operations.states",
    "Algorithm": "ratelimit.algorithms",
    "ApiError": "core.errors",
    "ApiVersion": "fastapi.parameters",
    "Batch": "pagination.batches",
    "Caller": "core.caller",
    "Collection": "fastapi.paging",
    "ConfigurationError": "core.errors",
    "CursorPage": "fastapi.pages",
    "CursorRequest": "fastapi.pages",
    "Deprecation": "http.deprecation",
    "DerivedKey": "fastapi.parameters",
    "ErrorCode": "core.errors",
    "IfMatch": "fastapi.conditional",
    "Limit": "core.limits",
    "OperationContext": "operations.context",
    "Page": "fastapi.pages",
    "PageRequest": "fastapi.pages",
    "RateLimitStatus": "ratelimit.direct",
    "Surefoot": "facade",
    "Ulid": "pagination.ids",
    "UncountedPage": "fastapi.pages",
    "UlidType": "pagination.ids",
    "apply_patch": "fastapi.patching",
    "include_name": "db.migrations",
    "new_ulid": "pagination.ids",
    "patch_model": "fastapi.patching",
    "policy": "fastapi.policy",
}

if not TYPE_CHECKING:
    __all__ = list(_HOMES)

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'surefoot' has no attribute {name!r}")
        return getattr(import_module(f"surefoot.{_HOMES[name]}"), name)
