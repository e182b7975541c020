"""The service's one Surefoot. Its settings come from `APP_` variables."""

from typing import Annotated

from fastapi import Depends
from sqlalchemy.ext.asyncio import AsyncSession

from surefoot import ErrorCode, Surefoot

from .auth import authenticate

CARD_DECLINED = ErrorCode("CARD_DECLINED", 402, "VALIDATION", "The card was declined.")
NOT_PAID = ErrorCode("NOT_PAID", 402, "VALIDATION", "The invoice was not paid in time.")

# Handlers only flush. Surefoot commits their rows together with the response stored for the key.
surefoot = Surefoot(
    authenticate=authenticate, commit_on_success=True, errors=[CARD_DECLINED, NOT_PAID]
)

Session = Annotated[AsyncSession, Depends(surefoot.session)]
