"""What is stored of an operation: its owner as a pseudonym, and everything else encrypted."""

from typing import Any, NamedTuple

from pydantic_core import from_json, to_json

from surefoot.core.caller import Caller
from surefoot.core.errors import Failure
from surefoot.core.keyring import Cipher, Keyring
from surefoot.operations.states import PATH, OperationStatus


class Starter(NamedTuple):
    """Who started an operation, and the prefix that their URLs have."""

    caller: Caller | None
    realm: str = ""
    root_path: str = ""

    def on_behalf_of(self, caller: Caller | None) -> "Starter":
        """Another caller is taken to use the service's first way to authenticate."""
        return self if caller in (None, self.caller) else Starter(caller, "", self.root_path)

    def status_url(self, id: str) -> str:
        return f"{self.root_path}{PATH}/{id}"

    def owner(self, keyring: Keyring) -> tuple[str, str]:
        """The pseudonyms of its tenant and its principal."""
        if self.caller is None:
            return "", ""
        return keyring.tenant(self.caller), keyring.principal(self.caller, self.realm)


def outcome_of(failure: Failure) -> dict[str, Any]:
    """`http` is the status for a request that waits, where the code has one."""
    is_cancelled = failure.code == "OPERATION_CANCELLED"
    has_status = not is_cancelled and failure.code != "BATCH_PARTIAL_FAILURE"
    return {
        "status": OperationStatus.CANCELLED if is_cancelled else OperationStatus.FAILED,
        "error": failure.members(),
        "http": [failure.status, failure.headers] if has_status else None,
    }


class Seal:
    """One operation's key. Each piece is bound to its place, so none can stand in for another."""

    def __init__(self, keyring: Keyring, id: str) -> None:
        self._cipher = Cipher(keyring.digest("operation", id))

    def close(self, place: str | int, content: bytes) -> bytes:
        return self._cipher.seal(content, str(place).encode())

    def open(self, place: str | int, sealed: bytes) -> bytes:
        return self._cipher.open(bytes(sealed), str(place).encode())

    def close_json(self, place: str | int, value: Any) -> bytes:
        return self.close(place, to_json(value, fallback=str, inf_nan_mode="null"))

    def open_json(self, place: str | int, sealed: bytes) -> Any:
        return from_json(self.open(place, sealed))

    def close_input(self, starter: Starter, input: bytes) -> bytes:
        caller = starter.caller
        facts = caller and [caller.id, caller.tenant, caller.kind, caller.org]
        return self.close("input", b"%b\n%b" % (to_json([facts, *starter[1:]]), input))

    def open_input(self, sealed: bytes) -> tuple[Starter, bytes]:
        head, _, input = self.open("input", sealed).partition(b"\n")
        facts, realm, root_path = from_json(head)
        return Starter(facts and Caller(*facts), realm, root_path), input
