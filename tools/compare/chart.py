"""Summaries as a picture: a panel for each cell, and a group of bars for each dtype."""

from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any

from matplotlib.figure import Figure
from matplotlib.patches import Patch

from .engines import is_peer
from .latency import is_latency
from .summary import Summary
from .table import figure

_OWN_COLOURS = ("#0b62d6", "#6aa9f4", "#08306b", "#17becf")
_PEER_COLOURS = ("#e69f00", "#7f8c8d", "#cc79a7", "#009e73", "#8c564b", "#bcbd22")


def draw(summaries: Sequence[Summary], path: Path) -> None:
    engines = list(dict.fromkeys(engine for summary in summaries for engine, _ in summary.rows))
    colours: dict[str, str] = {}
    for peers, palette in ((False, _OWN_COLOURS), (True, _PEER_COLOURS)):
        side = [engine for engine in engines if is_peer(engine) == peers]
        colours |= {engine: palette[i % len(palette)] for i, engine in enumerate(side)}
    heights = [1.1 + 0.2 * (len(summary.rows) + len(summary.dtypes)) for summary in summaries]
    width = max(7, 2.3 * max(len(summary.cells) for summary in summaries))
    picture = Figure(figsize=(width, sum(heights) + 0.4), layout="constrained")
    strips = picture.subfigures(len(summaries), squeeze=False, height_ratios=heights)[:, 0]
    for strip, summary in zip(strips, summaries, strict=True):
        strip.suptitle(summary.title, fontweight="bold", fontsize=11)
        panels = strip.subplots(1, len(summary.cells), squeeze=False, sharey=True)[0]
        for panel, cell in zip(panels, summary.cells, strict=True):
            _draw_panel(panel, summary, cell, colours)
        panels[0].invert_yaxis()
    keys = [Patch(color=colour, label=engine) for engine, colour in colours.items()]
    picture.legend(handles=keys, loc="outside lower center", ncols=min(4, len(keys)), frameon=False)
    picture.savefig(path, dpi=130)


def _draw_panel(panel: Any, summary: Summary, cell: str, colours: dict[str, str]) -> None:
    places = {row: i + 0.7 * summary.dtypes.index(row[1]) for i, row in enumerate(summary.rows)}
    for row, place in places.items():
        if values := summary.values(row, cell):
            middle, low, high = median(values), min(values), max(values)
            panel.barh(place, middle, 0.86, color=colours[row[0]])
            panel.hlines(place, low, high, color="black", linewidth=0.8)
            panel.text(high, place, f" {figure(middle, 1)}", va="center", fontsize=8)
    centres = [median(at for row, at in places.items() if row[1] == d) for d in summary.dtypes]
    panel.set_yticks(centres, summary.dtypes)
    panel.set_title(cell, fontsize=10)
    unit = "higher is better" if cell.endswith("/s") else "tokens/s"
    panel.set_xlabel("lower is better" if is_latency(cell) else unit, fontsize=8)
    panel.set_xticks([])
    panel.margins(x=0.25)
    panel.tick_params(length=0)
    panel.spines[["top", "right", "bottom"]].set_visible(False)
