"""`./dev soak`: a worker on each backend loses session after session, and must not grow."""

import argparse
import concurrent.futures
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil

from tests import harness as servers

from .workers import Workers

SESSION_SECONDS = 2
MOST_GROWTH = {"kB": 1024, "threads": 1, "descriptors": 1}


def soak(kind: str, minutes: float) -> bool:
    samples: dict[str, list[int]] = {name: [] for name in MOST_GROWTH}
    # A lone Oxia server would tell clients its own address, and so lead them past the relay.
    settings = {"cluster": "true"} if kind == "oxia" else {}
    with (
        servers.start(kind, 1, links="relayed", **settings) as server,
        tempfile.TemporaryDirectory() as folder,
        Workers(Path(folder), SESSION_SECONDS) as workers,
    ):
        assert server.links
        worker = workers.add(server.new_url())
        process = psutil.Process(worker.pid)
        end = time.monotonic() + 60 * minutes
        while time.monotonic() < end:
            time.sleep(2)
            samples["kB"].append(process.memory_info().rss // 1024)
            samples["threads"].append(process.num_threads())
            samples["descriptors"].append(process.num_fds())
            server.links.cut(lambda link: link.purpose == "client")
            time.sleep(SESSION_SECONDS + 0.5)
            server.links.heal(reset=len(samples["kB"]) % 2 == 0)
        workers.finish()
        losses = sum(line.get("event") == "session_lost" for line in workers.lines(worker))

    flat = losses >= len(samples["kB"]) / 2
    figures = []
    for name, values in samples.items():
        # The first fifth is left for warming up.
        fifth = max(1, len(values) // 5)
        early, late = (
            statistics.median(part) for part in (values[fifth : 2 * fifth], values[-fifth:])
        )
        flat = flat and late - early <= MOST_GROWTH[name]
        figures.append(f"{early:,.0f} to {late:,.0f} {name}")
    verdict = "flat" if flat else "FAILED"
    print(f"{kind}: {verdict}; {losses} sessions lost; {', '.join(figures)}", flush=True)
    return flat


def main() -> int:
    parser = argparse.ArgumentParser(prog="./dev soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument(
        "kinds", nargs="*", default=["zookeeper", "oxia", "etcd"], metavar="BACKEND"
    )
    arguments = parser.parse_args()
    with concurrent.futures.ProcessPoolExecutor(len(arguments.kinds)) as pool:
        running = [pool.submit(soak, kind, arguments.minutes) for kind in arguments.kinds]
        return 0 if all([each.result() for each in running]) else 1


if __name__ == "__main__":
    sys.exit(main())
