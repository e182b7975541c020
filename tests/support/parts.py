"""The parts of a running service, for tests that must wait for one or prove that none leaks."""

from surefoot.web.installed_app import installed_on


def service_of(app):
    return installed_on(app).options.service


async def runtime_of(app):
    return await installed_on(app).runtime()
