"""What an operator can do to an operation that has gone wrong: resume, close or retry it."""

from surefoot.core.errors import ApiError
from surefoot.db.connection import DriverConnection
from surefoot.db.sql import Sql
from surefoot.operations import events, signals, table
from surefoot.operations.journal import StepRecord, StepState, read_records, seal_entry
from surefoot.operations.sealing import closed_outcome, new_id
from surefoot.operations.states import Accepted, OperationStatus
from surefoot.operations.store import WRITER_TIMEOUT, OperationStore
from surefoot.operations.table import ENDED, IS_UNFINISHED, IS_UNKNOWN
from surefoot.operations.views import Row

# Compare the outcome too, because the operation may have been resumed and got stuck again since.
_UNCHANGED = f"id = :id AND {IS_UNKNOWN} AND outcome = :outcome RETURNING 1"
_RESUME = Sql(f"""
    UPDATE {{own}}operations SET status = 'PENDING', outcome = NULL, runs = 0, due_at = {{now}},
        began_at = {{now}}, name = {table.MARK} || {table.NAME}
    WHERE {_UNCHANGED}
""")
_ADD_ENTRY = Sql("INSERT INTO {own}operation_steps VALUES (:id, :number, :content)")
_CLOSE_UNKNOWN = Sql(f"UPDATE {{own}}operations SET {ENDED} WHERE {_UNCHANGED}")
_CLOSE_RUNNING = Sql(f"""
    UPDATE {{own}}operations SET status = 'FAILED', outcome = :outcome, {ENDED}
    WHERE id = :id AND {IS_UNFINISHED} RETURNING 1
""")
_MARK_RETRIED = Sql("""
    UPDATE {own}operations SET retried_as = :retry WHERE id = :id AND retried_as IS NULL RETURNING 1
""")
_RETRIED_AS = Sql("SELECT retried_as FROM {own}operations WHERE id = :id")


async def resume(store: OperationStore, row: Row, result: str | None) -> None:
    """Queue the operation again. Its unknown step is done if there is a `result`, or else rerun."""
    if not (row.is_unknown and row.outcome):
        raise _conflict(f"It is {row.status}, and waits for no operator.")
    seal, length, record = store.seal(row.id), 0, None
    step = seal.decrypt_json("outcome", row.outcome)["need"][0]
    async for number, each in read_records(store.run, store.keyring, row.id):
        length, record = number + 1, each if each.id == step else record
    if record is not None and record.kind != "children":
        record = _resumed(record, result, store.clock.now())
    elif result is not None:
        raise _conflict("No step is unknown, so there is no step to give a result to.")
    elif record is not None:
        # The failure of a child that was closed may now be raised in the function.
        record = record._replace(is_accepted=record.state == StepState.DONE)

    def write(connection: DriverConnection) -> None:
        if not connection.run(_RESUME, id=row.id, outcome=row.outcome):
            raise _changed()
        if record is not None:
            entry = seal_entry(seal, length, [record])
            connection.run(_ADD_ENTRY, id=row.id, number=length, content=entry)

    await store.pools.main.transact(write)
    store.hooks.nudge_runners()


async def close(store: OperationStore, row: Row) -> None:
    """Leave the operation FAILED, to expire like any other."""
    if row.is_unknown:
        if not await store.run(lambda c: c.run(_CLOSE_UNKNOWN, id=row.id, outcome=row.outcome)):
            raise _changed()
    elif row.status == OperationStatus.RUNNING and row.worker:
        # Send the signal first, because on SQLite the step may hold the write lock. Its worker
        # then abandons the step, and may record the operation's end before this function does.
        await store.run_on_signals(signals.send, row.id, signals.Signal.CLOSE)
        await store.run(table.end_transaction, row.worker)
        sealed = store.seal(row.id).encrypt_json("outcome", closed_outcome(store.errors, row.id))
        transact = store.pools.own.transact
        if not await transact(_close_running, row.id, sealed, patience=WRITER_TIMEOUT):
            return
        store.telemetry.count("operations.finished", operation=row.name, status="FAILED")
    else:
        raise _conflict(f"It is {row.status}, so it neither hangs nor waits for an operator.")
    await events.warn_of_untaken(store, row.id, row.name)
    store.hooks.nudge_runners()


async def retry(store: OperationStore, row: Row) -> Accepted:
    if row.is_unknown:
        raise _conflict("It waits for an operator, and may have acted. Resume it or close it.")
    if row.status not in (OperationStatus.FAILED, OperationStatus.CANCELLED):
        raise _conflict(f"It is {row.status}. Only a failed or cancelled one can be retried.")
    if row.items is not None:
        raise _conflict("It is a batch, whose finished items would run again. Start a new one.")
    # The journal decides, because the children's rows do not show all the work that has been done.
    # A child may have expired, have been retried, or have children of its own.
    async for _, record in read_records(store.run, store.keyring, row.id):
        if record.kind == "children":
            raise _conflict(
                "It used context.call or context.map, so a retry would start all its children "
                "again. Retry each child that failed, or start a new operation for what is left."
            )
    if row.input is None:
        raise _conflict("It ended under an earlier release, which did not keep its input.")
    starter, input = store.seal(row.id).decrypt_input(row.input)
    id, same = new_id(), ("name", "tenant", "principal", "cancellable", "unique_key")
    values = {name: getattr(row, name) for name in same}
    values |= {"id": id, "input": store.seal(id).encrypt_input(starter, input)}

    def write(connection: DriverConnection) -> None:
        if not connection.run(_MARK_RETRIED, id=row.id, retry=id):
            earlier = connection.run(_RETRIED_AS, id=row.id)
            raise (
                _conflict(f"It was retried already, as {earlier[0][0]}.") if earlier else _changed()
            )
        if unfinished := table.insert(connection, **values):
            raise _conflict(f"Only one like it may be unfinished, and {unfinished[0]} is.")

    await store.pools.main.transact(write)
    store.hooks.nudge_runners()
    return starter.accepted(id, OperationStatus.PENDING)


def _resumed(record: StepRecord, result: str | None, now: float) -> StepRecord:
    record = record._replace(since=now, until=0, failure=None, raised=None, saved_at=now)
    if result is not None:
        # Drop the digest, so that the operator's result counts whatever the arguments now are.
        record = record._replace(result=result, is_accepted=True, digest=None)
        return record._replace(state=StepState.DONE, is_unclear=False)
    if record.state == StepState.DONE:
        return record
    return record._replace(state=StepState.WAITING, tries=0)


def _close_running(connection: DriverConnection, id: str, outcome: bytes) -> bool:
    return bool(connection.run(_CLOSE_RUNNING, id=id, outcome=outcome))


def _conflict(message: str) -> ApiError:
    return ApiError("CONFLICT", message)


def _changed() -> ApiError:
    return _conflict("The operation changed just now; look again.")
