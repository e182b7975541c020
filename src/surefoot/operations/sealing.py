"""What is stored of an operation: its owner as a pseudonym, and everything else encrypted."""

import os
import time
from typing import Any, NamedTuple

from pydantic_core import from_json, to_json
from ulid import ULID

from surefoot.core.caller import Caller, realm_of
from surefoot.core.errors import ApiError, Failure, Registry
from surefoot.core.keyring import Cipher, Keyring
from surefoot.core.telemetry import current_traceparent
from surefoot.operations.states import PATH, Accepted, OperationStatus


def new_id() -> str:
    """Return a ULID that cannot be guessed, as only its id protects an anonymous operation."""
    return str(ULID.from_bytes((time.time_ns() // 1_000_000).to_bytes(6) + os.urandom(10)))


class Starter(NamedTuple):
    """Who started an operation, and the prefix that their URLs have."""

    caller: Caller | None
    realm: str = ""
    root_path: str = ""
    # The span in which a stored operation was started.
    traceparent: str | None = None

    def on_behalf_of(self, caller: Caller | None) -> "Starter":
        """Return the starter of an operation that is started with this `caller=`."""
        if caller is None or caller == self.caller:
            return self
        return Starter(caller, realm_of(caller), self.root_path)

    def status_url(self, id: str) -> str:
        return f"{self.root_path}{PATH}/{id}"

    def accepted(self, id: str, status: str) -> Accepted:
        url = self.status_url(id)
        return Accepted(operation_id=id, status_url=url, status=OperationStatus(status))

    def owner(self, keyring: Keyring) -> tuple[str, str]:
        """Return the pseudonyms of the caller's tenant and principal."""
        if self.caller is None:
            return "", ""
        return keyring.tenant(self.caller), keyring.principal(self.caller, self.realm)


def outcome_of(failure: Failure) -> dict[str, Any]:
    """Return what is stored of a failed operation. `http` is for a request that waits for it."""
    is_cancelled = failure.code == "OPERATION_CANCELLED"
    has_status = not is_cancelled and failure.code != "BATCH_PARTIAL_FAILURE"
    return {
        "status": OperationStatus.CANCELLED if is_cancelled else OperationStatus.FAILED,
        "error": failure.members(),
        "http": [failure.status, failure.headers] if has_status else None,
    }


def unknown_outcome(
    errors: Registry, id: str, then: str = "It waits for an operator."
) -> dict[str, Any]:
    message = f"The operation may or may not have taken effect. {then}"
    error = ApiError("IDEMPOTENT_OUTCOME_UNKNOWN", message, details={"operationId": id})
    return outcome_of(errors.resolve(error))


def closed_outcome(errors: Registry, id: str) -> dict[str, Any]:
    return unknown_outcome(errors, id, "An operator has ended it.")


def failure_in(outcome: dict[str, Any]) -> Failure:
    status, headers = outcome.get("http") or (500, {})
    return Failure(status, **outcome["error"], headers=headers)


class Seal:
    """Encrypts what is stored of one operation, with a key that only this operation has.

    A value decrypts only under the label that it was encrypted with, such as `"input"` or a part's
    number, so that one stored value cannot be swapped for another.
    """

    def __init__(self, keyring: Keyring, id: str) -> None:
        self._cipher = Cipher(keyring.digest("operation", id))

    def encrypt(self, label: str | int, content: bytes) -> bytes:
        return self._cipher.seal(content, str(label).encode())

    def decrypt(self, label: str | int, sealed: bytes) -> bytes:
        return self._cipher.open(bytes(sealed), str(label).encode())

    def encrypt_json(self, label: str | int, value: Any) -> bytes:
        return self.encrypt(label, to_json(value, fallback=str, inf_nan_mode="null"))

    def decrypt_json(self, label: str | int, sealed: bytes) -> Any:
        return from_json(self.decrypt(label, sealed))

    def encrypt_input(self, starter: Starter, input: bytes) -> bytes:
        caller = starter.caller
        fields = caller and [caller.id, caller.tenant, caller.kind, caller.org]
        head = [fields, starter.realm, starter.root_path]
        head += filter(None, [current_traceparent()])
        return self.encrypt("input", b"%b\n%b" % (to_json(head), input))

    def decrypt_input(self, sealed: bytes) -> tuple[Starter, bytes]:
        head, _, input = self.decrypt("input", sealed).partition(b"\n")
        fields, *rest = from_json(head)
        return Starter(fields and Caller(*fields), *rest), input
