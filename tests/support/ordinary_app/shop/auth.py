import hashlib
from typing import Annotated

from fastapi import Depends, HTTPException
from fastapi.security import OAuth2PasswordBearer
from sqlmodel import Session, select

from .database import get_session
from .models import User

SessionDep = Annotated[Session, Depends(get_session)]
oauth2 = OAuth2PasswordBearer(tokenUrl="token")


def hash_password(name: str, password: str) -> str:
    return hashlib.pbkdf2_hmac("sha256", password.encode(), name.encode(), 1000).hex()


def get_current_user(token: Annotated[str, Depends(oauth2)], session: SessionDep) -> User:
    user = session.exec(select(User).where(User.token == token)).first()
    if user is None:
        raise HTTPException(401, "Unknown token", headers={"WWW-Authenticate": "Bearer"})
    user.requests += 1
    session.commit()
    return user


CurrentUser = Annotated[User, Depends(get_current_user)]
