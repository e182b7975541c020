"""A scenario's rounds as a Markdown table."""

from collections.abc import Mapping, Sequence
from statistics import median

from benchmarks.options import Figures
from benchmarks.scenarios import Scenario

Rounds = Mapping[str, Sequence[Figures]]


def medians(rounds: Sequence[Figures]) -> Figures:
    return {heading: median(figures[heading] for figures in rounds) for heading in rounds[0]}


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.1f}"


def row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def header(headings: Sequence[str]) -> str:
    return f"{row(headings)}\n{row(['---', *['---:'] * (len(headings) - 1)])}"


def table(scenario: Scenario, results: Rounds) -> str:
    """Medians, the range of the first figure, and each subject's ratio to each baseline on it."""
    middle = {name: medians(rounds) for name, rounds in results.items()}
    compared, *others = next(iter(middle.values()))
    subjects = {contender.name for contender in scenario.subjects} & set(results)
    baselines = [each.name for each in scenario.baselines if subjects and each.name in results]
    headings = ["", compared, "range", *others, *(f"vs {name}" for name in baselines)]
    lines = [header(headings)]
    for name, figures in middle.items():
        values = [each[compared] for each in results[name]]
        ratios = [
            f"{figures[compared] / middle[baseline][compared]:.2f}x" if name in subjects else ""
            for baseline in baselines
        ]
        spread = f"{_number(min(values))} to {_number(max(values))}"
        rest = [_number(figures[heading]) for heading in others]
        lines.append(row([name, _number(figures[compared]), spread, *rest, *ratios]))
    return "\n".join(lines)
