"""Helpers for an app's own tests: check retries, races and crashes, and move the clock."""

from surefoot.testing.clock import move_clock, run_until_idle
from surefoot.testing.conformance import assert_responses_documented
from surefoot.testing.crashes import assert_survives_crash
from surefoot.testing.retries import assert_survives_race, assert_survives_retry

__all__ = [
    "assert_responses_documented",
    "assert_survives_crash",
    "assert_survives_race",
    "assert_survives_retry",
    "move_clock",
    "run_until_idle",
]
