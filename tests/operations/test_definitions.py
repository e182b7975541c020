"""Typed input and results, and mistakes that are refused by name."""

import subprocess
import sys
import uuid
from datetime import UTC, datetime
from decimal import Decimal

import pytest
from pydantic import BaseModel, Field, SecretStr, ValidationError
from sqlalchemy.orm import Session

from surefoot import Caller, ConfigurationError, OperationContext
from tests.operations.conftest import own_rows
from tests.operations.shop import Note, Task


class Payment(BaseModel):
    amount: Decimal = Field(serialization_alias="sum")
    due: datetime
    memo: str | None = None


class Receipt(BaseModel):
    text: str = Field(serialization_alias="receiptText")


@pytest.fixture
def shop(sqlite_url, open_shop):
    return open_shop(sqlite_url)


def run(shop, function, input=None):
    operation = shop.surefoot.operation(uuid.uuid4().hex)(function)
    with shop.surefoot.open_sync_session() as session:
        accepted = operation.start_sync(session, input, caller=Caller("ana"))
    return shop.client.outcome(accepted.status_url)


def test_the_function_gets_the_input_as_it_was_given(shop):
    received = []

    def pay(payment: Payment) -> None:
        received.append(payment)

    payment = Payment(amount=Decimal("0.10000000000000001"), due=datetime.now(UTC))
    run(shop, pay, payment)
    assert received == [payment]
    assert received[0].model_fields_set == {"amount", "due"}


def test_a_generated_default_is_drawn_once(shop):
    class Order(BaseModel):
        id: uuid.UUID = Field(default_factory=uuid.uuid4)

    def place(order: Order) -> uuid.UUID:
        return order.id

    assert run(shop, place, order := Order())["result"] == str(order.id)


def test_the_result_is_filtered_through_its_type(shop):
    def receipt() -> Receipt:
        return Note(text="paid", unique="private")

    def broken(session: Session) -> Receipt:
        session.add(Note(text="lost"))
        return 7

    assert run(shop, receipt)["result"] == {"receiptText": "paid"}
    assert run(shop, broken)["error"]["code"] == "INTERNAL_ERROR"
    assert shop.notes() == []


def test_input_that_is_wrong_or_would_arrive_changed_starts_nothing(shop):
    def log_in(password: SecretStr) -> None: ...

    with pytest.raises(TypeError, match="changes on its way through JSON"):
        run(shop, log_in, SecretStr("hunter2"))
    with pytest.raises(ValidationError):
        run(shop, shop.work_sync, "not a task")
    assert own_rows(shop, "operations") == []


@pytest.mark.parametrize(
    ("name", "media_type"), [("../a", "text/csv"), ('a"b', "text/csv"), ("a", "text/csv\r\nX: y")]
)
def test_a_file_cannot_put_its_own_text_in_a_url_or_header(shop, name, media_type, caplog):
    def make(context: OperationContext) -> None:
        context.file(name, media_type)

    assert run(shop, make)["status"] == "FAILED"
    assert "ValueError" in caplog.text


@pytest.mark.parametrize(
    ("name", "function", "complaint"),
    [
        ("async", lambda: None, "registered twice"),
        ("two words", lambda: None, "needs a name"),
        ("new", lambda a, b: None, "one input"),
        ("new", lambda: (yield), "not yield"),
        (lambda: None, None, "Name the operation"),
    ],
)
def test_a_wrong_registration_is_refused(shop, name, function, complaint):
    with pytest.raises(ConfigurationError, match=complaint):
        shop.surefoot.operation(name)(function)


def test_a_session_that_is_not_the_librarys_is_refused(shop):
    refusal = pytest.raises(ConfigurationError, match="Surefoot's sessions")
    with Session(shop.surefoot.engine) as session, refusal:
        shop.operations["sync"].start_sync(session, Task())


def test_a_worker_with_nothing_to_run_says_so(sqlite_url, tmp_path):
    (tmp_path / "idle.py").write_text(f"import surefoot; it = surefoot.Surefoot({sqlite_url!r})")
    command = [sys.executable, "-m", "surefoot", "worker", "idle:it"]
    ran = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert ran.returncode != 0
    assert "No operation is registered" in ran.stderr
