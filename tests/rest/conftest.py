from tests.web.conftest import app, client, make_surefoot, serve, surefoot

__all__ = ["app", "client", "make_surefoot", "serve", "surefoot"]
