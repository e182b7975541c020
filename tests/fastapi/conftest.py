from tests.http.conftest import app, make_surefoot, serve, surefoot

__all__ = ["app", "make_surefoot", "serve", "surefoot"]
