"""The programs under measurement. Each runs in its own process, set up by `BENCH_*` variables."""
