"""Draws each cell's ratio against its size, with a panel for each collective, as SVG."""

import io

import matplotlib
from matplotlib.figure import Figure

from .report import Cell, size_name

COLOURS = {"slice": "#0072b2", "buffer": "#d55e00", "floor": "#808080"}
PANEL_INCHES = 2.6


def series_of(cells: list[Cell]) -> dict[str, dict[int, float]]:
    """At each size, the best peer's time over that of each of our memories, and over the floor."""
    series: dict[str, dict[int, float]] = {name: {} for name in COLOURS}
    for cell in cells:
        if cell.ratio and cell.best_peer_time:
            series[cell.memory][cell.size] = cell.ratio
            if cell.floor:
                series["floor"][cell.size] = cell.best_peer_time / cell.floor
    return {name: ratios for name, ratios in series.items() if ratios}


def draw(cells: list[Cell], title: str) -> Figure:
    ops = list(dict.fromkeys(cell.op for cell in cells))
    figure = Figure(figsize=(max(PANEL_INCHES * len(ops), 7), 3.8), layout="constrained")
    figure.suptitle(f"Times as fast as the best peer: {title}", parse_math=False)
    panels = figure.subplots(ncols=max(len(ops), 1), sharey=True, squeeze=False)[0]
    legend = {}
    for op, panel in zip(ops, panels, strict=False):
        own = [cell for cell in cells if cell.op == op]
        sizes = sorted({cell.size for cell in own})
        for name, ratios in series_of(own).items():
            measured = sorted(ratios)
            (legend[name],) = panel.plot(
                [sizes.index(size) for size in measured],
                [ratios[size] for size in measured],
                color=COLOURS[name],
                linestyle=":" if name == "floor" else "-",
                marker=".",
                label=name,
            )
        panel.set_title(op)
        panel.set_xticks(range(len(sizes)), map(size_name, sizes), rotation=40, ha="right")
        panel.set_yscale("log", base=2)
        panel.yaxis.set_major_formatter("{x:g}")
        panel.grid(axis="y", color="#dddddd")
        panel.axhline(1, color="black", linewidth=1)
    # However close the libraries are, the axis shows a factor of two each way.
    low, high = panels[0].get_ylim()
    panels[0].set_ylim(min(low, 0.5), max(high, 2))
    if legend:
        figure.legend(handles=legend.values(), loc="outside lower center", ncols=len(legend))
    return figure


def svg(cells: list[Cell], title: str) -> str:
    text = io.StringIO()
    # Words stay text, and the same figures give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "ringspan"}):
        draw(cells, title).savefig(text, format="svg", metadata={"Date": None})
    return text.getvalue()
