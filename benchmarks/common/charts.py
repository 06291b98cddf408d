"""Saves the charts that the README and the docs show."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

_FOLDER = Path(__file__).parents[2] / "docs/charts"


def new_figure() -> Figure:
    return Figure(figsize=(8, 3), layout="constrained")


def save(figure: Figure, name: str) -> None:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    _FOLDER.mkdir(exist_ok=True)
    # Text stays text, and the same figures give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": name}):
        figure.savefig(_FOLDER / f"{name}.svg", metadata={"Date": None})
