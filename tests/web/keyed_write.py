"""A keyed write to put on any app or router, and the proof that it is protected."""

from uuid import uuid4

from fastapi import Depends

from tests.web.shop import ANA, AUTHENTICATED, Note, texts


def add_write(router, surefoot, path="/notes", *dependencies):
    @router.post(path, status_code=201, dependencies=[*AUTHENTICATED, *dependencies])
    def create(session=Depends(surefoot.sync_session)):
        session.add(note := Note(text=uuid4().hex))
        session.commit()
        return {"text": note.text}


def assert_written_once(client, surefoot, url="/notes"):
    before, headers = texts(surefoot), ANA | {"Idempotency-Key": uuid4().hex}
    first, retry = (client.post(url, headers=headers) for _ in range(2))
    assert first.status_code == 201, first.text
    assert (retry.content, retry.headers["idempotent-replayed"]) == (first.content, "true")
    assert texts(surefoot) == [*before, first.json()["data"]["text"]]
    return first, retry
