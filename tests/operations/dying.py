"""Run one parent to its end in processes that are each killed at the next point of a list.

`python -m tests.operations.dying ID` prints each point at which a process was killed.
"""

import os
import signal
import sys
from datetime import UTC, datetime

from surefoot.operations import children, events, schedules, table
from surefoot.testing import move_clock, run_until_idle
from tests.operations.checkout import Checkout, add_family

# The functions whose statements commit something. A kill comes before one, or after its commit.
# The order keeps any one operation from crashing so often in a row that it needs an operator.
WRITES = {
    "schedule": (schedules.Scheduler, "_fire"),
    "events.add": (events, "add"),
    "children.start": (children, "start"),
    "table.add_entries": (table, "add_entries"),
    "table.finish": (table, "finish"),
    "children.wake_parents": (children, "wake_parents"),
}


def die_at(when, owner, name):
    write = getattr(owner, name)

    def write_and_die(*args, **kwargs):
        if when == "after":
            write(*args, **kwargs)
            next(each for each in args if hasattr(each, "run_with")).commit()
        os.kill(os.getpid(), signal.SIGKILL)

    setattr(owner, name, write_and_die)


def work(id, is_first):
    shop = Checkout(os.environ["SHOP_DIRECTORY"], operations_concurrency=1)
    surefoot = shop.surefoot
    add_family(surefoot, shop)

    # Its one time comes within the test's first minutes.
    @surefoot.operation("tick", schedule=f"{(BEGAN.minute + 2) % 60} * * * *")
    def tick(due: datetime) -> None: ...

    # The first process knows the schedule before its time, and the others start after that.
    move_clock(surefoot, "0m" if is_first else "3m")
    run_until_idle(surefoot, "3m" if is_first else "0m")
    if not surefoot.operations.get_sync(id).events:
        with surefoot.open_sync_session() as session:
            surefoot.operations.send_sync(session, id, "go", 2)
    run_until_idle(surefoot)


BEGAN = datetime.now(UTC)

if __name__ == "__main__":
    points = [(when, name) for name in WRITES for when in ("before", "after")]
    for number, point in enumerate([*points, None]):
        if (pid := os.fork()) == 0:
            if point:
                die_at(point[0], *WRITES[point[1]])
            work(sys.argv[1], number == 0)
            os._exit(0)
        if os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGKILL:
            print(*point, flush=True)
