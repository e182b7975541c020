from sqlmodel import Field, SQLModel


class User(SQLModel, table=True):
    id: int | None = Field(default=None, primary_key=True)
    name: str = Field(unique=True)
    password_hash: str
    token: str | None = None
    requests: int = 0


class NewOrder(SQLModel):
    item: str = Field(min_length=1)


class Order(NewOrder, table=True):
    id: int | None = Field(default=None, primary_key=True)
    user_id: int = Field(foreign_key="user.id")
