"""`./dev bench peers`: this library, ZooKeeper's C client and Curator, in turn on one server."""

import argparse
import json
import statistics
import subprocess
from collections.abc import Callable
from pathlib import Path

from tests import servers
from tests.servers.zookeeper import CURATOR_CLASS_PATH

RECORDS = 10_000
Figures = dict[str, float]
Run = Callable[[], Figures]


def output_of(*line: object, stdin: str = "") -> str:
    words = list(map(str, line))
    return subprocess.check_output(words, input=stdin, text=True, timeout=600)


class Bench:
    def __init__(self, address: str, curator: "subprocess.Popen[str]", seconds: float) -> None:
        self._address = address
        self._curator = curator
        self._seconds = seconds

    def ours(self, work: str, *options: object) -> Run:
        line = [servers.command(), "--store", f"zk://{self._address}", "--json", "bench", work]
        return lambda: json.loads(output_of(*line, "--duration", f"{self._seconds}s", *options))

    def c(self, work: str, in_flight: int, per_request: int = 1) -> Run:
        line = [servers.built("bench/c_peer"), self._address, work, in_flight, per_request]
        return lambda: json.loads(output_of(*line, self._seconds, RECORDS))

    def curator(self, work: str, width: int) -> Run:
        def run() -> Figures:
            assert self._curator.stdin and self._curator.stdout
            print(work, width, self._seconds, file=self._curator.stdin, flush=True)
            figures: Figures = json.loads(self._curator.stdout.readline())
            return figures

        return run


def compare(title: str, key: str, ours: Run, peers: dict[str, Run], rounds: int) -> list[Figures]:
    """Prints a row for each peer, and gives the last round. The first round only warms up."""
    runs = [ours, *peers.values()]
    results = [[run() for run in runs] for _ in range(rounds + 1)][1:]

    def column(index: int, name: str) -> list[float]:
        return [each[index][name] for each in results]

    def cell(index: int) -> str:
        values = column(index, key)
        digits = 0 if min(values) >= 10 else 2
        low, middle, high = (f"{f(values):,.{digits}f}" for f in (min, statistics.median, max))
        return f"{middle} ({low} to {high}) | {statistics.median(column(index, 'cpu_us')):.1f}"

    for index, name in enumerate(peers, 1):
        ratio = statistics.median(column(0, key)) / statistics.median(column(index, key))
        print(f"| {title} | {cell(0)} | {name} | {cell(index)} | {ratio:,.2f} |", flush=True)
    return results[-1]


def compare_all(bench: Bench, rounds: int) -> None:
    print("| Work | Ours | CPU µs | Peer | Theirs | CPU µs | Ratio |")
    print("|---|---:|---:|---|---:|---:|---:|")
    rate = "per_second"
    peers = {"Curator": bench.curator("put", 1000), "C, 100 a request": bench.c("put", 1000, 100)}
    ours, curator, _ = compare("Puts a second", rate, bench.ours("put"), peers, rounds)
    for title, work in ("With one conflict in ten", "conflict"), ("Gets a second", "get"):
        compare(title, rate, bench.ours(work), {"Curator": bench.curator(work, 1000)}, rounds)
    for work in "put", "get":
        alone = bench.ours(work, "--in-flight", 1)
        compare(f"One {work} at a time, p50 µs", "p50_us", alone, {"C": bench.c(work, 1)}, rounds)
    for title, sessions in ("Mutex cycles a second", 1), ("Hand-offs among 8 sessions", 8):
        peers = {"Curator": bench.curator("mutex", sessions)}
        compare(title, rate, bench.ours("mutex", "--sessions", sessions), peers, rounds)
    peers = {"Ours, from the server": bench.ours("get", "--in-flight", 1)}
    compare("Cached gets a second", rate, bench.ours("cached"), peers, rounds)
    print(f"\nPeak memory under the put load: {ours['peak_mb']:.0f} MB,", end=" ")
    print(f"against Curator's {curator['peak_mb']:.0f} MB.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    with servers.start("zookeeper", java="-Xms1g -Xmx1g", tickTime="2000") as zookeeper:
        address = zookeeper.address()
        script = "".join(f"put /peer/{n} {'v' * 128}\n" for n in range(RECORDS))
        output_of(servers.command(), "--store", f"zk://{address}", "shell", stdin=script)
        line = ["java", "-Dorg.slf4j.simpleLogger.defaultLogLevel=error", "-cp", CURATOR_CLASS_PATH]
        line += [str(Path(__file__).with_name("CuratorPeer.java")), address, str(RECORDS)]
        pipe = subprocess.PIPE
        with subprocess.Popen(line, stdin=pipe, stdout=pipe, text=True) as curator:
            compare_all(Bench(address, curator, arguments.seconds), arguments.rounds)


if __name__ == "__main__":
    main()
