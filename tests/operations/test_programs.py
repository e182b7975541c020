"""Random programs, cut off at every commit and resumed, end as they do without cuts."""

import random
from collections import Counter

import pytest
from sqlalchemy import select

from surefoot import ApiError, Caller, OperationContext, Retry
from surefoot.testing import assert_survives_crash
from tests.operations.checkout import DECLINED
from tests.operations.shop import Note

_LEAVES = ["write", "write", "pay", "pay", "flaky", "refused", "give up", "sleep", "event", "map"]


def draw(chance, size, has_mail):
    """A program is a list of `(kind, label, body)`."""
    program = []
    while size > 0:
        kinds = _LEAVES + ["loop", "catch", "finally"] * (size > 1) + ["mail"] * has_mail
        kind, label = chance.choice(kinds), f"{chance.getrandbits(16):04x}"
        is_block = kind in ("loop", "catch", "finally")
        inner = chance.randint(1, min(size - 1, 2)) if is_block else 0
        # A failure that nothing catches ends the program, so most are inside a `catch`.
        if kind in ("refused", "give up") and chance.random() < 0.7:
            program.append(("catch", label, [(kind, label, [])]))
        else:
            program.append((kind, label, draw(chance, inner, has_mail)))
        size -= 1 + inner
    return program


class World:
    """The rows, the provider and the operation that interprets a program."""

    def __init__(self, shop, flow, program):
        self.shop, self.program = shop, program
        # What was done outside, by the operation's id, in order.
        self.outside = {}
        self._keys = set()
        self.operation = shop.surefoot.operation("program")(flow(self.run))
        self.child = shop.surefoot.operation("child")(self.run_child)

    async def run(self, context) -> list[str]:
        return await self.interpret(self.program, context, "")

    async def run_child(self, input: tuple[str, str], context: OperationContext) -> str:
        return await context.step(self.write, *input)

    async def interpret(self, program, context, round):
        results, id = [], context.id
        for kind, name, body in program:
            label = name + round
            if kind == "write":
                results += [await context.step(self.write, id, label, undo=self.erase)]
            elif kind in ("pay", "flaky"):
                results += [await context.step(self.pay, id, label, kind, undo=self.refund)]
            elif kind == "refused":
                await context.step(self.refuse, label)
            elif kind == "give up":
                await context.step(self.fail, label, retry=Retry(attempts=2, then="fail"))
            elif kind == "mail":
                await context.step(self.mail, id, label)
            elif kind == "sleep":
                await context.sleep("1h")
            elif kind == "event":
                results += [await context.wait_for(label, str, timeout="1d")]
            elif kind == "cancel":
                await context.wait_for("cancel", timeout="1d")
            elif kind == "map":
                results += await context.map(self.child, [(id, f"{label} child")] * 2)
            elif kind == "loop":
                for count in "ab":
                    results += await self.interpret(body, context, round + count)
            elif kind == "catch":
                try:
                    results += await self.interpret(body, context, round)
                except ApiError as error:
                    results += [error.code]
            else:
                try:
                    results += await self.interpret(body, context, round)
                finally:
                    await context.step(self.write, id, f"{label} finally")
        return [each.removeprefix(id) for each in results]

    def write(self, id: str, label: str, session) -> str:
        session.add(Note(text=f"{id} {label}"))
        return f"{id} {label}"

    def erase(self, text: str, session) -> None:
        session.add(Note(text=f"{text} erased"))

    def pay(self, id: str, label: str, kind: str, derived_key) -> str:
        if derived_key not in self._keys:
            self._keys.add(derived_key)
            self.outside.setdefault(id, []).append(label)
            if kind == "flaky":
                raise ConnectionError
        return f"{id} {label}"

    def refund(self, text: str, derived_key) -> None:
        id, label = text.split(" ", 1)
        self.pay(id, f"{label} refunded", "pay", derived_key)

    def refuse(self, _label: str, derived_key) -> None:
        raise ApiError(DECLINED)

    def fail(self, _label: str, session) -> None:
        session.add(Note(text="never"))
        raise LookupError

    def mail(self, id: str, label: str) -> None:
        self.outside.setdefault(id, []).append(f"mail {label}")

    def start(self, _key):
        with self.shop.surefoot.open_sync_session() as session:
            return self.operation.start_sync(session, caller=Caller("ana"))

    def deliver(self, operation):
        api, name = self.shop.surefoot.operations, operation.steps[-1].name
        if name == "cancel":
            api.cancel_sync(operation.id)
        else:
            with self.shop.surefoot.open_sync_session() as session:
                api.send_sync(session, operation.id, name, f"got {name}")

    def rows(self):
        with self.shop.surefoot.open_sync_session() as session:
            return list(session.scalars(select(Note.text).order_by(Note.id)))

    def count(self):
        ended = self.shop.surefoot.operations.list_sync(name="program", limit=999, details=False)
        return Counter(ended=len(ended), rows=len(self.rows()))


def seeds():
    for seed in range(24):
        database, kind = ["sqlite", "postgres"][seed % 2], ["async", "sync"][seed // 2 % 2]
        yield pytest.param(seed, database, kind, marks=[pytest.mark.long] * (seed not in (0, 3)))


@pytest.mark.parametrize(("seed", "any_url", "kind"), list(seeds()), indirect=["any_url"])
def test_a_program_that_is_cut_off_anywhere_ends_as_it_does_uncut(
    seed, any_url, kind, flow, open_shop
):
    chance = random.Random(seed)
    program = draw(chance, 4, has_mail=seed % 5 == 4)
    if seed % 3 == 0:
        program.insert(chance.randint(1, len(program)), ("finally", "end", [("cancel", "", [])]))
    world = World(shop := open_shop(any_url), flow, program)
    assert_survives_crash(shop.surefoot, world.start, world.count, deliver=world.deliver)

    rows = world.rows()

    def history(operation):
        own = [text.removeprefix(operation.id) for text in rows if text.startswith(operation.id)]
        ending = operation.status, operation.result, operation.error and operation.error.code
        return own, world.outside.get(operation.id, []), ending

    *cut, calm = shop.surefoot.operations.list_sync(name="program", limit=999)
    assert (calm.is_unknown, "never" in rows, len(cut) > 4) == (False, False, True)
    for operation in cut:
        if not operation.is_unknown:
            assert history(operation) == history(calm), program
            continue
        # Only a step that is never repeated may leave doubt, and all before it is as without cuts.
        assert operation.unknown_step.startswith("mail#"), program
        for got, expected in zip(history(operation)[:2], history(calm), strict=False):
            assert got == expected[: len(got)], program
