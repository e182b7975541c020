"""A GET under one more kind of limit, and proof that the limit was in force."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from benchmarks import checks
from benchmarks.apps.shop import CONCURRENCY, COST, QUOTA
from benchmarks.deployment import Deployment
from benchmarks.load import Load
from benchmarks.options import Options
from benchmarks.workloads import GET
from tests.support.server import Server


class PolicyLoad(Load):
    def prepare(self, deployment: Deployment, server: Server, options: Options) -> None:
        super().prepare(deployment, server, options)
        _CHECKS[deployment.contender.env["BENCH_POLICY"]](server)


def _check_cost(server: Server) -> None:
    # Three, because a window may end between two.
    a, b, c = (int(checks.send(server, GET).headers["X-RateLimit-Remaining"]) for _ in range(3))
    checks.require(COST in (a - b, b - c), f"a request did not cost {COST}")


def _check_quota(server: Server) -> None:
    first, second = (checks.send(server, GET).headers for _ in range(2))
    spent = int(first["X-RateLimit-Remaining"]) - int(second["X-RateLimit-Remaining"])
    checks.require((int(first["X-RateLimit-Limit"]), spent) == (QUOTA, 1), "no quota was spent")


def _check_concurrency(server: Server) -> None:
    # It has the same policy, and runs for long enough to meet the cap. `send` accepts a 200 too.
    slow = replace(GET, path="/v1/slowProfile", status=429)
    with ThreadPoolExecutor(CONCURRENCY + 1) as threads:
        answers = [threads.submit(checks.send, server, slow) for _ in range(CONCURRENCY + 1)]
    admitted = sum(answer.result().status == 200 for answer in answers)
    checks.require(0 < admitted <= CONCURRENCY, f"{admitted} requests ran at once")


_CHECKS = {"cost": _check_cost, "quota": _check_quota, "concurrency": _check_concurrency}
