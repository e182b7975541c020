"""Paying an invoice in steps. A payment finishes by itself after a crash, and charges once."""

from typing import Annotated

from fastapi import APIRouter, Depends
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field
from sqlalchemy.ext.asyncio import AsyncSession

from surefoot import Accepted, ApiError, OperationContext, Retry, Ulid, policy

from . import provider
from .auth import CurrentCaller, authenticate
from .models import Invoice, InvoiceStatus, owner_of
from .schemas import Text, only_a_number
from .service import CARD_DECLINED, NOT_PAID, Session, surefoot

router = APIRouter(tags=["invoices"])


class NewInvoice(BaseModel):
    cents: Annotated[
        int, Field(ge=1, le=1_000_000, examples=[1200]), BeforeValidator(only_a_number)
    ]
    card: Annotated[Text, Field(max_length=40)] = Field(
        "good",
        description="The stand-in provider refuses `declined`, and answers `slow` late. With "
        "`later`, the invoice waits 15 minutes for the provider's webhook. With `lost`, the "
        "provider charges but does not answer, and the invoice waits for an operator.",
    )


class InvoiceOut(BaseModel):
    model_config = ConfigDict(from_attributes=True)

    id: Ulid
    cents: int
    status: InvoiceStatus
    charge: str | None


async def open_invoice(owner: str, cents: int, session: AsyncSession) -> str:
    session.add(invoice := Invoice(owner=owner, cents=cents, status=InvoiceStatus.OPEN))
    await session.flush()
    return invoice.id


async def void_invoice(id: str, session: AsyncSession) -> None:
    (await session.get_one(Invoice, id)).status = InvoiceStatus.VOID


async def charge_card(new: NewInvoice, derived_key: str) -> str:
    return await provider.charge(new.cents, new.card, idempotency_key=derived_key)


async def mark_paid(id: str, charge: str, session: AsyncSession) -> InvoiceOut:
    invoice = await session.get_one(Invoice, id)
    invoice.status, invoice.charge = InvoiceStatus.PAID, charge
    return InvoiceOut.model_validate(invoice)


async def refund(charge: str, derived_key: str) -> None:
    await provider.refund(charge, idempotency_key=derived_key)


@surefoot.operation("invoices.pay")
async def pay(new: NewInvoice, context: OperationContext) -> InvoiceOut:
    id = await context.step(open_invoice, owner_of(context.caller), new.cents, undo=void_invoice)
    # The `lost` card gets one try, so that the console has an unknown outcome to show. A second try
    # would find the charge and succeed.
    retry = Retry(attempts=1 if new.card == "lost" else None)
    charge = await context.step(charge_card, new, undo=refund, timeout="30s", retry=retry)
    return await context.step(mark_paid, id, charge)


async def ask_for_payment(cents: int, reference: str, derived_key: str) -> None:
    await provider.ask_for_payment(cents, reference, idempotency_key=derived_key)


@surefoot.operation("invoices.payLater", cancellable=False)
async def pay_later(cents: int, context: OperationContext) -> InvoiceOut:
    id = await context.step(open_invoice, owner_of(context.caller), cents, undo=void_invoice)
    await context.step(ask_for_payment, cents, context.id, timeout="30s")
    try:
        charge = await context.wait_for("paid", str, timeout="15m")
    except TimeoutError:
        raise ApiError(NOT_PAID) from None
    return await context.step(mark_paid, id, charge)


@router.post(
    "/v1/invoices",
    status_code=201,
    dependencies=[Depends(authenticate), policy(errors=[CARD_DECLINED])],
)
async def create_invoice(new: NewInvoice, session: Session) -> InvoiceOut | Accepted:
    """The answer is the paid invoice, or a 202 if it is paid later or takes over 20 seconds."""
    if new.card == "later":
        return await pay_later.start(session, new.cents)
    return await pay.start(session, new, wait="20s")


@router.get("/v1/invoices/{id}")
async def get_invoice(id: Ulid, caller: CurrentCaller, session: Session) -> InvoiceOut:
    invoice = await session.get(Invoice, id)
    if invoice is None or invoice.owner != owner_of(caller):
        raise ApiError("RESOURCE_NOT_FOUND", "There is no such invoice.")
    return InvoiceOut.model_validate(invoice)
