# SPDX-License-Identifier: GPL-2.0
"""Benchmark results, as a table, as JSON and as a chart."""

import json
import math
from dataclasses import asdict, dataclass
from statistics import median
from xml.sax.saxutils import escape


@dataclass
class Result:
    """The rounds of one measure. The first series is ours, and the second its peer."""

    name: str
    unit: str
    conditions: str
    series: dict[str, list[float]]
    lower_is_better: bool
    target: float | None

    def ratios(self) -> dict[str, float]:
        """Our median over that of each other series."""
        ours, *others = self.series
        return {name: median(self.series[ours]) / median(self.series[name]) for name in others}

    @property
    def ratio(self) -> float | None:
        return next(iter(self.ratios().values()), None)

    @property
    def met(self) -> bool | None:
        if self.target is None or self.ratio is None:
            return None
        return self.ratio <= self.target if self.lower_is_better else self.ratio >= self.target


def _number(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def table(result: Result) -> str:
    """Formats the medians, the spread from lowest to highest, and the ratios."""
    lines = [f"{result.name} ({result.unit}; {result.conditions})"]
    ratios = result.ratios()
    for name, rounds in result.series.items():
        spread = f"{_number(min(rounds))} to {_number(max(rounds))}"
        ratio = f"ours is {ratios[name]:.2f} times this" if name in ratios else ""
        lines.append(f"  {name:<10}{_number(median(rounds)):>8}  {spread:<18}{ratio}".rstrip())
    if result.met is not None:
        bound = "at most" if result.lower_is_better else "at least"
        lines.append(f"  target: {bound} {result.target:g}, {'met' if result.met else 'MISSED'}")
    return "\n".join(lines)


def as_json(results: list[Result]) -> str:
    records = [
        {
            **asdict(result),
            "medians": {name: median(rounds) for name, rounds in result.series.items()},
            "ratios": result.ratios(),
            "met": result.met,
        }
        for result in results
    ]
    return json.dumps(records, indent=1) + "\n"


def chart(results: list[Result]) -> str:
    """Draws how many times better than its peer each measure is, on a log scale, as SVG."""
    level, doubling, row, top = 480, 60, 22, 44

    def position(result: Result, ratio: float) -> float:
        doublings = math.log2(ratio) * (-1 if result.lower_is_better else 1)
        return level + doubling * min(max(doublings, -2), 4.5)

    rows = [(result, result.ratio) for result in results if result.ratio]
    bottom = top + row * len(rows)
    shapes = ['<text x="10" y="16">Times better than the peer. A black mark is the target.</text>']
    for power in range(-2, 5):
        x = level + doubling * power
        shapes.append(f'<path d="M{x} {top}V{bottom}" stroke="#ccc"/>')
        shapes.append(f'<text x="{x}" y="{top - 6}" text-anchor="middle">{2**power:g}</text>')
    for index, (result, ratio) in enumerate(rows):
        y = top + row * index
        colour = "#c44" if result.met is False else "#27a"
        end = position(result, ratio)
        shapes.append(f'<text x="10" y="{y + 15}">{escape(result.name)}</text>')
        shapes.append(
            f'<path d="M{level} {y + 11}H{end:.0f}" stroke="{colour}" stroke-width="12"/>'
        )
        if result.target:
            mark = position(result, result.target)
            shapes.append(f'<path d="M{mark:.0f} {y + 2}v18" stroke="#000" stroke-width="2"/>')
    return "\n".join(
        [
            "<!-- SPDX-License-Identifier: GPL-2.0 -->",
            f'<svg xmlns="http://www.w3.org/2000/svg" width="770" height="{bottom + 10}"'
            ' font-family="sans-serif" font-size="12">',
            '<rect width="100%" height="100%" fill="#fff"/>',
            *shapes,
            "</svg>\n",
        ]
    )
