"""The shop as a server, a worker or a Celery worker loads it."""

import os

from tests.operations.shop import Shop

shop = Shop(os.environ["SHOP_DIRECTORY"])
app, surefoot = shop.app, shop.surefoot

if broker := os.environ.get("SHOP_BROKER"):
    from celery import Celery

    celery = Celery(broker=broker)
    surefoot.use_celery(celery)
