import secrets
from typing import Annotated

from fastapi import Depends, FastAPI, HTTPException
from fastapi.security import OAuth2PasswordRequestForm
from sqlmodel import select

from .auth import CurrentUser, SessionDep, hash_password
from .models import NewOrder, Order, User

app = FastAPI()

Credentials = Annotated[OAuth2PasswordRequestForm, Depends()]


@app.post("/users", status_code=201)
def sign_up(form: Credentials, session: SessionDep):
    session.add(User(name=form.username, password_hash=hash_password(form.username, form.password)))
    session.commit()


@app.post("/token")
def log_in(form: Credentials, session: SessionDep):
    user = session.exec(select(User).where(User.name == form.username)).first()
    if user is None or user.password_hash != hash_password(form.username, form.password):
        raise HTTPException(400, "Wrong name or password")
    user.token = secrets.token_urlsafe()
    session.commit()
    return {"access_token": user.token, "token_type": "bearer"}


@app.post("/orders", status_code=201)
def create_order(new: NewOrder, user: CurrentUser, session: SessionDep) -> Order:
    order = Order(item=new.item, user_id=user.id)
    session.add(order)
    session.commit()
    session.refresh(order)
    return order


@app.get("/orders")
def list_orders(user: CurrentUser, session: SessionDep) -> list[Order]:
    return session.exec(select(Order).where(Order.user_id == user.id)).all()
