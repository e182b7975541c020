"""The shop as a server, a worker or a Celery worker loads it."""

import os

from surefoot import OperationContext
from tests.operations.checkout import Checkout, add_family
from tests.operations.shop import Shop

shop, checkout = Shop(os.environ["SHOP_DIRECTORY"]), Checkout(os.environ["SHOP_DIRECTORY"])
app, surefoot = shop.app, shop.surefoot
surefoot.operation("order")(checkout.place_sync)
add_family(surefoot, checkout)


@surefoot.operation("mail-async")
async def mail(_new: dict, context: OperationContext) -> None:
    for point in ("mail", "mailed"):
        await context.step(checkout.at, point)


@surefoot.operation("mail-sync")
def mail_sync(_new: dict, context: OperationContext) -> None:
    for point in ("mail", "mailed"):
        context.step_sync(checkout.at, point)


if os.environ.get("SHOP_HAS_SCHEDULE"):
    surefoot.operation("tick", schedule="* * * * *")(lambda: checkout.at("tick"))

if broker := os.environ.get("SHOP_BROKER"):
    from celery import Celery

    celery = Celery(broker=broker)
    limit = os.environ.get("SHOP_TIME_LIMIT")
    surefoot.use_celery(celery, soft_time_limit=limit and float(limit))
