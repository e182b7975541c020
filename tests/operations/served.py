"""The shop as a server, a worker or a Celery worker loads it."""

import os

from tests.operations.checkout import Checkout
from tests.operations.shop import Shop

shop = Shop(os.environ["SHOP_DIRECTORY"])
app, surefoot = shop.app, shop.surefoot

if broker := os.environ.get("SHOP_BROKER"):
    from celery import Celery

    celery = Celery(broker=broker)
    limit = os.environ.get("SHOP_TIME_LIMIT")
    surefoot.use_celery(celery, soft_time_limit=limit and float(limit))
    checkout = Checkout(os.environ["SHOP_DIRECTORY"])
    surefoot.operation("order")(checkout.place_sync)
