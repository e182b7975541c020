"""The webhook that the payment provider calls when an invoice has been paid."""

import hashlib
import hmac
import logging
import os
import time
from typing import Annotated

from fastapi import APIRouter, Depends, Header, Request
from pydantic import BaseModel
from sqlalchemy.ext.asyncio import AsyncSession

from surefoot import ApiError, OperationContext, Ulid, policy

from .invoices import refund
from .service import surefoot

logger = logging.getLogger(__name__)
router = APIRouter(tags=["webhooks"])

# A signed delivery that is older than this is refused, so that nobody can replay it later.
_LONGEST_DELIVERY = 300


class Payment(BaseModel):
    # The id of the operation that has asked for the payment.
    reference: Ulid
    charge: Ulid


def sign(secret: str, timestamp: str, body: bytes) -> str:
    return hmac.new(secret.encode(), timestamp.encode() + b"." + body, hashlib.sha256).hexdigest()


async def check_signature(
    request: Request,
    webhook_timestamp: Annotated[str, Header(pattern=r"^[0-9]{1,12}$")] = "0",
    webhook_signature: Annotated[str, Header()] = "",
) -> None:
    """Refuse a delivery that the provider has not signed, and all until the secret is set."""
    secret = os.environ.get("PROVIDER_WEBHOOK_SECRET", "")
    expected = sign(secret, webhook_timestamp, await request.body())
    is_signed = hmac.compare_digest(expected.encode(), webhook_signature.encode())
    if not (secret and is_signed and abs(time.time() - int(webhook_timestamp)) < _LONGEST_DELIVERY):
        raise ApiError("FORBIDDEN", "The signature is wrong, or too old.")


@surefoot.operation("invoices.refundLatePayment")
async def refund_late_payment(charge: str, context: OperationContext) -> None:
    await context.step(refund, charge)


async def take_payment(payment: Payment, session: AsyncSession) -> None:
    """Pass a payment to the operation that waits for it. If that has ended, refund the payment."""
    operation = await surefoot.operations.get(payment.reference)
    if operation is None or operation.name != "invoices.payLater":
        # A provider reports every payment on the account, so this one may be for something else.
        logger.warning("The charge %s is for no known invoice.", payment.charge)
    elif not await surefoot.operations.send(session, operation.id, "paid", payment.charge):
        await refund_late_payment.start(session, payment.charge)


@router.post(
    "/v1/webhooks",
    status_code=204,
    dependencies=[Depends(check_signature), policy(key="ignored", errors=["FORBIDDEN"])],
)
async def receive_payment(payment: Payment) -> None:
    """Record a payment once, however often it is delivered. Refund it if the invoice is void."""
    await surefoot.run_once(
        take_payment, principal="provider", use_case="payment", key=payment.charge, payload=payment
    )
