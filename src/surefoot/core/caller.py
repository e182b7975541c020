"""Who is calling."""

from dataclasses import dataclass

_TEXT = (str, type(None))


@dataclass(frozen=True)
class Caller:
    """An authenticated caller. Subclass it to carry more, such as a plan.

    Keys belong to `(tenant, kind, id)`. A caller of kind `"api_key"` that names an `org`
    shares that organisation's rate limit.
    """

    id: str
    tenant: str | None = None
    kind: str = "user"
    org: str | None = None

    def __post_init__(self) -> None:
        # A missing id would put strangers in one scope.
        if not isinstance(self.id, str) or not self.id:
            raise ValueError("A Caller's id must be a string that is not empty.")
        if not (isinstance(self.tenant, _TEXT) and isinstance(self.org, _TEXT)):
            raise ValueError("A Caller's tenant and org must each be a string or None.")
