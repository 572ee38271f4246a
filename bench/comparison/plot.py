"""Draws each cell's ratio against its size, with a panel for each collective, as SVG."""

from html import escape
from math import log2

from .report import Cell, size_name

PANEL_WIDTH, PANEL_HEIGHT = 215, 220
LEFT, TOP, GAP, BOTTOM = 48, 72, 16, 56
COLOURS = {"slice": "#0072b2", "buffer": "#d55e00", "floor": "#808080"}


def text(x: float, y: float, words: str, style: str = 'text-anchor="middle"') -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words)}</text>'


def series_of(cells: list[Cell]) -> dict[str, dict[tuple[str, int], float]]:
    """The best peer's time over that of each kind of our memory, and over the floor."""
    series: dict[str, dict[tuple[str, int], float]] = {}
    for cell in cells:
        if cell.ratio and cell.best_peer_time:
            series.setdefault(cell.memory, {})[cell.op, cell.size] = cell.ratio
            if cell.floor:
                series.setdefault("floor", {})[cell.op, cell.size] = (
                    cell.best_peer_time / cell.floor
                )
    return series


def svg(cells: list[Cell], title: str) -> str:
    series, ops = series_of(cells), list(dict.fromkeys(cell.op for cell in cells))
    powers = [log2(ratio) for points in series.values() for ratio in points.values()]
    low, high = int(min([0, *powers]) - 1), int(max([0, *powers]) + 1)
    width = max(LEFT + len(ops) * (PANEL_WIDTH + GAP), 640)

    def height_of(ratio: float) -> float:
        return TOP + PANEL_HEIGHT * (high - log2(ratio)) / (high - low)

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}"'
        f' height="{TOP + PANEL_HEIGHT + BOTTOM}" font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
        text(LEFT, 20, f"Times as fast as the best peer: {title}", 'font-size="14"'),
    ]
    for nth, name in enumerate(sorted(series, key=list(COLOURS).index)):
        parts.append(text(LEFT + 80 * nth, 42, f"● {name}", f'fill="{COLOURS[name]}"'))
    ticks = [2.0**power for power in range(low, high + 1, 1 + (high - low) // 10)]
    parts += [text(LEFT - 6, height_of(it) + 4, f"{it:g}", 'text-anchor="end"') for it in ticks]
    for panel, op in enumerate(ops):
        left = LEFT + panel * (PANEL_WIDTH + GAP)
        sizes = sorted({cell.size for cell in cells if cell.op == op})
        xs = {size: left + PANEL_WIDTH * (nth + 0.5) / len(sizes) for nth, size in enumerate(sizes)}
        parts.append(text(left + PANEL_WIDTH / 2, TOP - 8, op))
        for ratio in {1.0, *ticks}:
            stroke = "black" if ratio == 1 else "#ddd"
            parts.append(
                f'<path d="M{left} {height_of(ratio):.0f}h{PANEL_WIDTH}" stroke="{stroke}"/>'
            )
        for size, x in xs.items():
            y = TOP + PANEL_HEIGHT + 14
            slant = f'text-anchor="end" transform="rotate(-40 {x:.0f} {y})"'
            parts.append(text(x, y, size_name(size), slant))
        for name, ratios in series.items():
            points = [(x, height_of(ratios[op, at])) for at, x in xs.items() if (op, at) in ratios]
            line = " ".join(f"{x:.0f},{y:.0f}" for x, y in points)
            paint = f'stroke="{COLOURS[name]}" stroke-width="2"'
            dashes = ' stroke-dasharray="3"' if name == "floor" else ""
            parts.append(f'<polyline points="{line}" fill="none" {paint}{dashes}/>')
            parts += [f'<circle cx="{x:.0f}" cy="{y:.0f}" r="1.5" {paint}/>' for x, y in points]
    return "\n".join([*parts, "</svg>\n"])
