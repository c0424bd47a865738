"""Runs clients in turn, prints their figures as rows of a table, and draws the ratios."""

import statistics
from pathlib import Path

from .clients import Figures, Run

WARM_UPS = 2


class Table:
    def __init__(self, rounds: int, words: list[str]) -> None:
        """Only rows whose titles contain one of `words`, if there are any, are measured."""
        self._rounds = rounds
        self._words = words or [""]
        self._leads: dict[str, float] = {}
        print("| Work | Ours | CPU µs | Against | Its figure | CPU µs | Ratio |")
        print("|---|---:|---:|---|---:|---:|---:|")

    def compare(
        self, title: str, ours: Run, peers: dict[str, Run], key: str = "per_second"
    ) -> list[Figures]:
        """Prints a row for each peer, and gives the last round."""
        if not peers or not any(word in title for word in self._words):
            return []
        runs = [ours, *peers.values()]
        rounds = [[run() for run in runs] for _ in range(WARM_UPS + self._rounds)][WARM_UPS:]
        mine, *others = zip(*rounds, strict=True)
        for name, theirs in zip(peers, others, strict=True):
            self.row(title, key, mine, name, theirs)
        return rounds[-1]

    def row(
        self,
        title: str,
        key: str,
        ours: tuple[Figures, ...],
        peer: str,
        theirs: tuple[Figures, ...],
    ) -> None:
        ratio = _median(ours, key) / _median(theirs, key)
        cells = [title, _cell(ours, key), peer, _cell(theirs, key), _number(ratio)]
        print(f"| {' | '.join(cells)} |", flush=True)
        if key == "per_second" and not peer.startswith("ours"):
            self._leads[f"{title.removesuffix(' a second')}: {peer}"] = ratio

    def draw(self, file: Path) -> None:
        # Only the chart needs it.
        from matplotlib import figure, rcParams

        rcParams["svg.fonttype"] = "none"
        chart = figure.Figure(figsize=(8, 0.8 + 0.27 * len(self._leads)), layout="constrained")
        axes = chart.subplots()
        bars = axes.barh(list(self._leads), list(self._leads.values()), color="#3b6ea5")
        axes.bar_label(bars, fmt=" %.1f")
        axes.axvline(1, color="black", linewidth=0.8)
        axes.invert_yaxis()
        axes.margins(x=0.08, y=0.02)
        axes.set_xlabel("metastore's rate, as a multiple of the peer's")
        chart.savefig(file, metadata={"Date": None, "Creator": None})


def _median(runs: tuple[Figures, ...], key: str) -> float:
    return statistics.median(run[key] for run in runs)


def _number(value: float) -> str:
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def _cell(runs: tuple[Figures, ...], key: str) -> str:
    low, high = (_number(pick(run[key] for run in runs)) for pick in (min, max))
    spread = f" ({low} to {high})" if len(runs) > 1 else ""
    return f"{_number(_median(runs, key))}{spread} | {_number(_median(runs, 'cpu_us'))}"
