"""What a measurement is given, and what it returns."""

from dataclasses import dataclass

# By column heading. The first is the one that contenders are compared on.
Figures = dict[str, float]


@dataclass(frozen=True)
class Options:
    rounds: int = 3
    seconds: int = 3
    keys: int = 1_000_000
    minutes: int = 10
