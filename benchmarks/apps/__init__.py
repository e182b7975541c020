"""The programs under measurement. Each runs in its own process, set up by `BENCH_*` variables."""

import gc

# What a new project sets. It is here so that no contender can be started without it.
gc.set_threshold(20_000)
