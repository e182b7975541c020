"""A stand-in for a payment provider. Like a real one, it makes one charge for each key."""

import asyncio
import logging

from sqlalchemy import update

from surefoot import ApiError

from .models import Charge
from .service import CARD_DECLINED, surefoot

# The seconds that the `slow` card takes: long enough to kill the server after the charge.
SLOW_ANSWER = 5

logger = logging.getLogger(__name__)


async def charge(cents: int, card: str, idempotency_key: str) -> str:
    """Charge a card, and return the charge's id.

    The charge commits in its own session, so that it survives a crash as a real provider's would.
    """
    if card == "declined":
        raise ApiError(CARD_DECLINED)
    async with surefoot.open_session() as session:
        if (known := await session.get(Charge, idempotency_key)) is not None:
            logger.warning("Provider: %s was charged before, so it is not charged again.", known.id)
            return known.id
        session.add(made := Charge(key=idempotency_key, cents=cents))
        await session.commit()
    logger.warning("Provider: charged %d cents as %s.", cents, made.id)
    if card == "lost":
        raise TimeoutError("The provider did not answer.")
    if card == "slow":
        await asyncio.sleep(SLOW_ANSWER)
    return made.id


async def ask_for_payment(cents: int, reference: str, idempotency_key: str) -> None:
    """A real provider would show the customer a page, and call the webhook once they have paid."""
    logger.warning("Provider: waiting for %d cents, with the reference %s.", cents, reference)


async def refund(charge: str, idempotency_key: str) -> None:
    async with surefoot.open_session() as session:
        await session.execute(
            update(Charge).where(Charge.id == charge).values(refund=idempotency_key)
        )
        await session.commit()
    logger.warning("Provider: refunded %s.", charge)
