"""Who is calling."""

from dataclasses import dataclass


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
        if not (isinstance(self.tenant or "", str) and isinstance(self.org or "", str)):
            raise ValueError("A Caller's tenant and org must each be a string or None.")
