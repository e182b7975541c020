"""The liveness and readiness endpoints."""

from typing import Literal

from fastapi import APIRouter
from pydantic import BaseModel

from surefoot import policy

from .service import surefoot

router = APIRouter(tags=["status"])


class ServiceStatus(BaseModel):
    status: Literal["UP"]


class Readiness(BaseModel):
    status: Literal["READY"]


# This route has no rate limit, because a load balancer would mistake a 429 for an outage.
@router.get("/v1/ready", dependencies=[policy(rate_limited=False)])
async def get_readiness() -> Readiness:
    """For a load balancer: 503 while the database is unreachable or read-only."""
    await surefoot.check_ready()
    return Readiness(status="READY")


@router.get("/v1/status")
async def get_status() -> ServiceStatus:
    return ServiceStatus(status="UP")
