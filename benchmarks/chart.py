"""Draws the README's chart from the timings that benchmarks.cpu saved: chart.py CSV SVG."""

import csv
import statistics
import sys
from collections import defaultdict
from pathlib import Path

import matplotlib.pyplot as plt

from benchmarks.cpu import OURS, PASSES, PEERS


def speedups(timings: Path, pass_name: str) -> dict[str, list[float]]:
    """For each peer, its time over ours in each case that it ran."""
    cases: dict[str, dict[str, float]] = defaultdict(dict)
    with timings.open(newline="") as file:
        for row in csv.DictReader(file):
            if row["pass"] == pass_name:
                cases[row["case"]][row["column"]] = float(row["seconds"])
    ratios = defaultdict(list)
    for seconds in cases.values():
        ours = min(seconds[column] for column in OURS)
        peers = {peer: seconds[peer] / ours for peer in PEERS if peer in seconds}
        for peer, ratio in (peers | {"fastest of each case": min(peers.values())}).items():
            ratios[peer].append(ratio)
    return ratios


def main(timings: Path, picture: Path) -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "0", "font.size": 10})
    figure, panels = plt.subplots(1, 2, figsize=(9, 3.3), sharex=True, sharey=True)
    names = [*PEERS, "fastest of each case"]
    for panel, pass_name in zip(panels, PASSES.values(), strict=True):
        for peer, ratios in speedups(timings, pass_name).items():
            mean, place = statistics.geometric_mean(ratios), names.index(peer)
            panel.plot(ratios, [place] * len(ratios), "|", color="#9db7d5")
            panel.plot(mean, place, "o", color="#12407a")
            panel.text(mean, place - 0.25, f"{mean:.1f}\N{MULTIPLICATION SIGN}", ha="center")
        panel.axvline(1, color="gray", linewidth=0.8)
        panel.set(title=pass_name, xscale="log", ylim=(len(names) - 0.5, -0.8))
        panel.set_xticks([0.5, 1, 2, 4, 8, 16], ["0.5", "1", "2", "4", "8", "16"])
        panel.set_yticks(range(len(names)), names)
        panel.minorticks_off()
        panel.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("The peer's time over ours: each case, and the geometric mean", fontsize=10)
    figure.tight_layout()
    figure.savefig(picture, metadata={"Date": None})


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
