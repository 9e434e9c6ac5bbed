"""The pictures in docs/."""

from html import escape
from pathlib import Path

from finetune.monitoring.report import HEIGHT, WIDTH, chart

STYLE = """<style>
text {font: 11px sans-serif; fill: #333; text-anchor: middle} .up {text-anchor: end} .key {text-anchor: start}
path {stroke: #ddd} polyline {fill: none} circle {display: none} .bar {fill: #0072b2}
.run0 polyline {stroke: #e69f00; stroke-width: 6} .run1 polyline {stroke: #0072b2; stroke-width: 1.5}
</style><rect width="100%" height="100%" fill="white"/>"""


def _write(path: str, width: int, height: int, body: str) -> None:
    size = f'width="{width}" height="{height}"'
    Path(path).write_text(f'<svg xmlns="http://www.w3.org/2000/svg" {size}>{STYLE}{body}</svg>\n')


def write_curves(path: str, losses: dict[str, list[float]]) -> None:
    """Two curves, the first drawn wide so that it shows under the second."""
    keys = "".join(
        f'<g class="run{i}"><polyline points="340,{24 + 16 * i} 364,{24 + 16 * i}"/></g>'
        f'<text class="key" x="370" y="{28 + 16 * i}">{escape(name)}</text>'
        for i, name in enumerate(losses)
    )
    _write(path, WIDTH, HEIGHT, chart([list(enumerate(curve, start=1)) for curve in losses.values()]) + keys)


def write_bars(path: str, speeds: dict[str, float]) -> None:
    bars = []
    for row, (name, speed) in enumerate(speeds.items()):
        top, length = 8 + 24 * row, round(260 * speed / max(speeds.values()))
        bars.append(
            f'<text class="up" x="274" y="{top + 12}">{escape(name)}</text>'
            f'<rect class="bar" x="280" y="{top}" width="{length}" height="16"/>'
            f'<text class="key" x="{286 + length}" y="{top + 12}">{speed:,.0f} tokens/s</text>'
        )
    _write(path, 640, 8 + 24 * len(speeds), "".join(bars))
