"""Operations for the last release to leave in flight: `python -m tests.operations.released DIR`."""

import json
import os
import sys
import time
from pathlib import Path

from fastapi.testclient import TestClient

from surefoot import ApiError, Caller, OperationContext
from tests.operations.checkout import DECLINED, Checkout, NewOrder

LOOPS = ("in a loop", "after a loop")
STATES = ("asleep", "in a step", "between tries", "in an undo", "unknown", *LOOPS)


class Released(Checkout):
    """Each state has a directory of its own, for its script and its provider's books."""

    is_corrected = False

    def __init__(self, directory, state, database=None, **options):
        super().__init__(directory / state, database, **options)
        self.directory.mkdir(exist_ok=True)
        self.order = self.surefoot.operation(state.replace(" ", "-"))(self.place_order)

    async def place_order(self, state: str, context: OperationContext) -> str:
        order = await context.step(self.reserve, NewOrder(), undo=self.release)
        order = await context.step(self.pay, order, undo=self.refund)
        if state in LOOPS:
            await self.tip(state, context)
        if state == "asleep":
            await context.sleep("1h")
        await context.step(self.at, "mail")
        if state == "in an undo":
            raise ApiError(DECLINED)
        return (await context.step(self.confirm, order)).charge

    async def tip(self, state, context):
        """Release 0.2.0 allowed a new closure in each round of a loop."""
        for count, courier in enumerate(["al", "bo"], 1):
            if self.is_corrected:
                await context.step(self.at, f"tip {courier}", name="tip")
            else:
                await context.step(lambda who=courier: self.at(f"tip {who}"), name="tip")
            if count == LOOPS.index(state) + 1:
                await context.sleep("1h")


def main():
    urls = {}
    for state in STATES:
        shop = Released(Path(sys.argv[1]), state)
        point, script = {
            "asleep": ("pay", "pass"),
            "in a step": ("pay", "hang"),
            "between tries": ("pay", "429"),
            "in an undo": ("refund", "hang"),
            "unknown": ("mail", "break"),
            "in a loop": ("tip al", "pass"),
            "after a loop": ("tip bo", "pass"),
        }[state]
        shop.script(point, script)
        client = TestClient(shop.app, headers={"Authorization": "Bearer ana"}).__enter__()
        with shop.surefoot.open_sync_session() as session:
            urls[state] = url = shop.order.start_sync(
                session, state, caller=Caller("ana")
            ).status_url
        while not shop.times(point) or (
            script != "hang" and client.get(url).json()["data"]["status"] == "RUNNING"
        ):
            time.sleep(0.01)
    print(json.dumps(urls), flush=True)
    os._exit(0)


if __name__ == "__main__":
    main()
