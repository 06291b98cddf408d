"""Sums up the timings that benchmarks.cpu saved, and draws a chart: summary CSV SVG."""

import csv
import sys
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean

import matplotlib.pyplot as plt

from benchmarks.cases import ITEM_BYTES, OPS, Case, all_cases
from benchmarks.cpu import CONTROLS, OURS, PASSES, PEERS

FASTEST = "fastest peer"
MIB = 2**20

# For each case, a column's time over ours.
Ratios = dict[Case, dict[str, float]]


def read(path: Path, pass_name: str) -> Ratios:
    cases = {str(case): case for case in all_cases()}
    times: Ratios = defaultdict(dict)
    with path.open(newline="") as file:
        for row in csv.DictReader(file):
            if row["pass"] == pass_name:
                times[cases[row["case"]]][row["column"]] = float(row["seconds"])
    for seconds in times.values():
        seconds[FASTEST] = min(seconds[peer] for peer in PEERS if peer in seconds)
        ours = seconds[OURS]
        seconds.update({column: time / ours for column, time in seconds.items()})
    return times


def mean_and(worst: float | None, values: list[float]) -> str:
    return f"{geometric_mean(values):.1f} ({worst:.2f})" if values else ""


def by_peer(passes: dict[str, Ratios]) -> None:
    print("\nA peer's time over ours: the geometric mean over the cases, and the least.\n")
    print(f"| Op | Pass | {' | '.join([*PEERS, FASTEST])} |\n|---|---|{'--:|' * (len(PEERS) + 1)}")
    for pass_name, ratios in passes.items():
        for op in (*OPS, "all"):
            chosen = [found for case, found in ratios.items() if op in (case.op, "all")]
            columns = [[r[peer] for r in chosen if peer in r] for peer in (*PEERS, FASTEST)]
            cells = [mean_and(min(column, default=None), column) for column in columns]
            print(f"| {op} | {pass_name} | {' | '.join(cells)} |")


def kind(case: Case) -> str:
    """Cases of one kind are held back by the same thing."""
    if case.bytes < 4 * MIB:
        return "under 1 MiB" if case.bytes < MIB else "1 to 4 MiB"
    if case.shape[0] == 1:
        return "one long vector"
    if case.bytes >= 32 * MIB:
        return "32 MiB or more"
    layout = "strided" if case.axis != -1 else "rows of 3" if case.shape[-1] == 3 else "rows"
    return f"4 to 32 MiB, {layout}, {'16' if ITEM_BYTES[case.dtype] == 2 else '32 or 64'} bits"


def by_kind(passes: dict[str, Ratios]) -> None:
    print("\nThe geometric mean and the worst; a case is lost if a peer is over 5 % faster.\n")
    columns = ["cases", "fastest peer / ours", "lost", "ours / copy", "ours / ReLU"]
    columns.append("fastest peer / ReLU")
    print(f"| Input | Pass | {' | '.join(columns)} |\n|---|---|{'--:|' * len(columns)}")
    for pass_name, ratios in passes.items():
        kinds = defaultdict(list)
        for case in sorted(ratios, key=lambda case: (case.bytes >= MIB, kind(case))):
            kinds[kind(case)].append(ratios[case])
        for name, found in [*kinds.items(), ("all", list(ratios.values()))]:
            peers = [r[FASTEST] for r in found]
            lost = sum(ratio < 1 / 1.05 for ratio in peers)
            cells = [len(found), mean_and(min(peers), peers), lost]
            for control in CONTROLS:
                over_control = [1 / r[control] for r in found]
                cells.append(mean_and(max(over_control), over_control))
            cells.append(f"{geometric_mean(r[FASTEST] / r['ReLU'] for r in found):.1f}")
            print(f"| {name} | {pass_name} | {' | '.join(map(str, cells))} |")


def draw(passes: dict[str, Ratios], picture: Path) -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "0", "font.size": 10})
    figure, panels = plt.subplots(1, 2, figsize=(9, 3.3), sharex=True, sharey=True)
    peers = [*PEERS, FASTEST]
    for panel, (pass_name, ratios) in zip(panels, passes.items(), strict=True):
        for place, peer in enumerate(peers):
            if found := [r[peer] for r in ratios.values() if peer in r]:
                mean = geometric_mean(found)
                panel.plot(found, [place] * len(found), "|", color="#9db7d5")
                panel.plot(mean, place, "o", color="#12407a")
                panel.text(mean, place - 0.25, f"{mean:.1f}\N{MULTIPLICATION SIGN}", ha="center")
        panel.axvline(1, color="gray", linewidth=0.8)
        panel.set(title=pass_name, xscale="log", ylim=(len(peers) - 0.5, -0.8))
        panel.set_xticks([0.5, 1, 2, 4, 8, 16], ["0.5", "1", "2", "4", "8", "16"])
        panel.set_yticks(range(len(peers)), peers)
        panel.minorticks_off()
        panel.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("The peer's time over ours: each case, and the geometric mean", fontsize=10)
    figure.tight_layout()
    figure.savefig(picture, metadata={"Date": None})


def main(timings: Path, picture: Path) -> None:
    passes = {name: read(timings, name) for name in PASSES.values()}
    by_peer(passes)
    by_kind(passes)
    draw(passes, picture)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
