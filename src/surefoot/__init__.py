"""Idempotency keys, rate limits and one REST contract for FastAPI.

The public API is the names below, `surefoot.client` and `surefoot.testing`. Each name is imported
on first use, so that the command line starts fast and a queue consumer never imports FastAPI.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from surefoot.app import Surefoot as Surefoot
    from surefoot.core.caller import Caller as Caller
    from surefoot.core.errors import ApiError as ApiError
    from surefoot.core.errors import ConfigurationError as ConfigurationError
    from surefoot.core.errors import ErrorCode as ErrorCode
    from surefoot.core.limits import Algorithm as Algorithm
    from surefoot.core.limits import Limit as Limit
    from surefoot.db.migrations import include_name as include_name
    from surefoot.idempotency.api import Key as Key
    from surefoot.operations.context import OperationContext as OperationContext
    from surefoot.operations.retries import Retry as Retry
    from surefoot.operations.states import Accepted as Accepted
    from surefoot.operations.views import Operation as Operation
    from surefoot.ratelimit.direct import RateLimitStatus as RateLimitStatus
    from surefoot.rest.deprecation import Deprecation as Deprecation
    from surefoot.rest.pages import CursorPage as CursorPage
    from surefoot.rest.pages import CursorRequest as CursorRequest
    from surefoot.rest.pages import Page as Page
    from surefoot.rest.pages import PageRequest as PageRequest
    from surefoot.rest.pages import UncountedPage as UncountedPage
    from surefoot.rest.pagination.batches import Batch as Batch
    from surefoot.rest.pagination.ids import Ulid as Ulid
    from surefoot.rest.pagination.ids import UlidType as UlidType
    from surefoot.rest.pagination.ids import new_ulid as new_ulid
    from surefoot.rest.patching import apply_patch as apply_patch
    from surefoot.rest.patching import patch_model as patch_model
    from surefoot.web.conditional import IfMatch as IfMatch
    from surefoot.web.costs import RequestCost as RequestCost
    from surefoot.web.dependencies import ApiVersion as ApiVersion
    from surefoot.web.dependencies import DerivedKey as DerivedKey
    from surefoot.web.paging import Collection as Collection
    from surefoot.web.policy import policy as policy

# The module that defines each public name. The imports above repeat this for type checkers.
_MODULES = {
    "Accepted": "operations.states",
    "Algorithm": "core.limits",
    "ApiError": "core.errors",
    "ApiVersion": "web.dependencies",
    "Batch": "rest.pagination.batches",
    "Caller": "core.caller",
    "Collection": "web.paging",
    "ConfigurationError": "core.errors",
    "CursorPage": "rest.pages",
    "CursorRequest": "rest.pages",
    "Deprecation": "rest.deprecation",
    "DerivedKey": "web.dependencies",
    "ErrorCode": "core.errors",
    "IfMatch": "web.conditional",
    "Key": "idempotency.api",
    "Limit": "core.limits",
    "Operation": "operations.views",
    "OperationContext": "operations.context",
    "Page": "rest.pages",
    "PageRequest": "rest.pages",
    "RateLimitStatus": "ratelimit.direct",
    "RequestCost": "web.costs",
    "Retry": "operations.retries",
    "Surefoot": "app",
    "Ulid": "rest.pagination.ids",
    "UncountedPage": "rest.pages",
    "UlidType": "rest.pagination.ids",
    "apply_patch": "rest.patching",
    "include_name": "db.migrations",
    "new_ulid": "rest.pagination.ids",
    "patch_model": "rest.patching",
    "policy": "web.policy",
}

if not TYPE_CHECKING:
    __all__ = list(_MODULES)

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'surefoot' has no attribute {name!r}")
        return getattr(import_module(f"surefoot.{_MODULES[name]}"), name)
