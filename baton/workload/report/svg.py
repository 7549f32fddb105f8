"""Just enough SVG for line charts. Colours are classes of style.css."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from html import escape
from typing import NamedTuple

COLOURS = tuple(f"c{number}" for number in range(8))

_WIDTH, _HEIGHT = 520, 290
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 500, 12, 246

XY = tuple[float, float]


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    title: str = ""
    log: bool = False
    suffix: str = ""

    @classmethod
    def around(cls, values: Sequence[float], title: str, log: bool = False) -> "Axis":
        """A linear axis starts at 0. A logarithmic one cannot, and clamps what is tiny."""
        high = max(max(values, default=1), 1e-3)
        if log:
            return cls(max(min(values, default=1), high / 1e6) / 1.3, high * 1.3, title, log)
        return cls(0, high * 1.05, title)

    def share(self, value: float) -> float:
        value = min(max(value, self.low), self.high)
        if self.log:
            return math.log(value / self.low) / math.log(self.high / self.low)
        return (value - self.low) / (self.high - self.low)

    def ticks(self, most: int = 7) -> list[float]:
        if self.log and self.high / self.low > 5:
            powers = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)) + 1)
            choices = [
                [multiple * 10.0**power for power in powers for multiple in multiples]
                for multiples in ((1, 2, 5), (1, 3), (1,))
            ]
        else:
            unit = 10.0 ** math.floor(math.log10((self.high - self.low) / most))
            choices = [
                [step * (self.low // step + n) for n in range(10 * most + 2)]
                for step in (unit, 2 * unit, 5 * unit, 10 * unit, 20 * unit)
            ]
        inside = [[tick for tick in ticks if self.low <= tick <= self.high] for ticks in choices]
        return next((ticks for ticks in inside if len(ticks) <= most), inside[-1])

    def label(self, tick: float) -> str:
        return f"{tick:,.10g}{self.suffix}"


class Line(NamedTuple):
    name: str
    colour: str
    points: Sequence[XY]


class Guide(NamedTuple):
    """A dashed line across a chart, at a value of one axis."""

    colour: str
    x: float | None = None
    y: float | None = None


def chart(
    title: str, x: Axis, y: Axis, lines: Sequence[Line], guides: Sequence[Guide], dots: bool = False
) -> str:
    def at_x(value: float) -> float:
        return _LEFT + x.share(value) * (_RIGHT - _LEFT)

    def at_y(value: float) -> float:
        return _BOTTOM - y.share(value) * (_BOTTOM - _TOP)

    def upright(value: float, classes: str) -> str:
        return path([(at_x(value), _TOP), (at_x(value), _BOTTOM)], classes)

    def level(value: float, classes: str) -> str:
        return path([(_LEFT, at_y(value)), (_RIGHT, at_y(value))], classes)

    parts = [text((_LEFT + _RIGHT) / 2, _HEIGHT - 6, x.title)]
    for tick in x.ticks():
        parts += [upright(tick, "grid"), text(at_x(tick), _BOTTOM + 17, x.label(tick))]
    for tick in y.ticks():
        parts += [level(tick, "grid"), text(_LEFT - 7, at_y(tick) + 4, y.label(tick), "end")]
    parts += [upright(g.x, f"guide {g.colour}") for g in guides if g.x is not None]
    parts += [level(g.y, f"guide {g.colour}") for g in guides if g.y is not None]
    for name, colour, points in lines:
        parts.append(path([(at_x(a), at_y(b)) for a, b in points], f"curve {colour}"))
        parts += [
            f'<circle class="fill {colour}" cx="{at_x(a):.1f}" cy="{at_y(b):.1f}" r="3.5">'
            f"<title>{escape(name)}: {b:,.1f}{y.suffix} at {a:,.2f}</title></circle>"
            for a, b in (points if dots else ())
        ]
    return f"<div><h3>{escape(title)}</h3>{picture(title, _WIDTH, _HEIGHT, parts)}</div>"


def picture(title: str, width: int, height: int, parts: Iterable[str]) -> str:
    label = f'role="img" aria-label="{escape(title)}"'
    return f'<svg viewBox="0 0 {width} {height}" {label}>{"".join(parts)}</svg>'


def path(points: Iterable[XY], classes: str) -> str:
    steps = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    return f'<path class="{classes}" d="M{steps}"/>' if steps else ""


def text(x: float, y: float, words: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(words)}</text>'


def legend(entries: Iterable[tuple[str, str]]) -> str:
    """Takes a name and a colour for each entry."""
    items = (f'<span><i class="{colour}"></i>{escape(name)}</span>' for name, colour in entries)
    return f'<div class="legend">{"".join(items)}</div>'
