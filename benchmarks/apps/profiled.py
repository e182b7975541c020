"""Any contender under cProfile, from SIGUSR1 until SIGUSR2, so that start-up is left out."""

import cProfile
import os
import signal
from importlib import import_module

from fastapi import FastAPI


def create_app() -> FastAPI:
    profile = cProfile.Profile()
    signal.signal(signal.SIGUSR1, lambda *_: profile.enable())
    signal.signal(signal.SIGUSR2, lambda *_: profile.dump_stats(os.environ["BENCH_PROFILE"]))
    return import_module(f"benchmarks.apps.{os.environ['BENCH_APP']}").create_app()
