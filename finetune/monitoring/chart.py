"""A line chart as inline SVG."""

import math
from statistics import fmean

Curve = list[tuple[float, float]]  # (step, value), in the order of the steps

MAX_POINTS = 500
WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 480, 260, 62, 460, 12, 220


def _ticks(low: float, high: float, least_gap: float = 0) -> list[float]:
    """About five round numbers, which enclose `low` and `high`."""
    if high > low:
        span = max(high - low, 1e-4 * abs(high))
    elif high != 0:
        span = abs(high)
    else:
        span = 1
    rough = max(span / 5, least_gap, 1e-300)
    unit = 10.0 ** math.floor(math.log10(rough))
    gap = next(unit * factor for factor in (1, 2, 5, 10, 20) if unit * factor >= rough)
    first = math.floor(low / gap)
    return [gap * index for index in range(first, max(math.ceil(high / gap), first + 1) + 1)]


def _thinned(curve: Curve) -> Curve:
    size = max(math.ceil(len(curve) / MAX_POINTS), 1)
    groups = (curve[start : start + size] for start in range(0, len(curve), size))
    return [(fmean(step for step, _ in group), fmean(value for _, value in group)) for group in groups]


def chart(curves: list[Curve]) -> str:
    """Curve i gets the CSS class `run{i}`."""
    curves = [_thinned(curve) for curve in curves]
    if not any(curves):
        return "<p>Nothing was logged.</p>"
    steps, values = zip(*(point for curve in curves for point in curve), strict=True)
    across = _ticks(0, max(steps), least_gap=1)
    up = _ticks(min(values), max(values))

    def x(step: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * step / across[-1], 1)

    def y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value - up[0]) / (up[-1] - up[0]), 1)

    parts = [f'<text x="{(LEFT + RIGHT) / 2}" y="{HEIGHT - 4}">step</text>']
    parts += [f'<text x="{x(tick)}" y="{BOTTOM + 18}">{tick:,.0f}</text>' for tick in across]
    for tick in up:
        parts.append(f'<path d="M{LEFT} {y(tick)}H{RIGHT}"/>')
        parts.append(f'<text class="up" x="{LEFT - 6}" y="{y(tick) + 4}">{tick:,.6g}</text>')
    for index, curve in enumerate(curves):
        line = " ".join(f"{x(step)},{y(value)}" for step, value in curve)
        dots = (
            f'<circle cx="{x(step)}" cy="{y(value)}" r="2.5"/>' for step, value in curve if len(curve) < 30
        )
        parts.append(f'<g class="run{index}"><polyline points="{line}"/>{"".join(dots)}</g>')
    return f'<svg viewBox="0 0 {WIDTH} {HEIGHT}">{"".join(parts)}</svg>'
