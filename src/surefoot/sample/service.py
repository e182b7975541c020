"""The service's one Surefoot. Its settings come from `APP_` variables."""

from typing import Annotated

from fastapi import Depends
from sqlalchemy.ext.asyncio import AsyncSession

from surefoot import Surefoot

from .auth import authenticate

surefoot = Surefoot(authenticate=authenticate)

Session = Annotated[AsyncSession, Depends(surefoot.session)]
