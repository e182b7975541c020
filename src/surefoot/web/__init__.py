"""Surefoot's layer on a FastAPI app: how it is installed, and the stages of each request.

Read `exchange.py` first, which lists those stages in their order. `install.py` wraps an app in two
middlewares, `installed_app.py` finds the app's routes, and `gates.py` adds Surefoot's checks to
each route's dependencies. `policy.py` has the options that a route can set.

"Protection-only mode" means `Surefoot(envelope=False)`: idempotency keys and rate limits apply, and
the app's own responses keep their shape.
"""
