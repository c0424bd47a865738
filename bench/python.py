"""`./dev bench python`: the Python package and kazoo, in turn on one ZooKeeper."""

import argparse
import json
import os
import sys

from tests import harness as servers
from tests.harness.base import ROOT

from .clients import RECORDS, Clients, Run, output_of
from .table import Table

IN_FLIGHT = 1000
# kazoo runs at each of these, and its best counts.
KAZOO_IN_FLIGHT = (30, 100, 1000)


def client(name: str, work: str, in_flight: int, zk: Clients) -> Run:
    line = [sys.executable, "-m", "bench.python_client", name, zk.server.address(), work]
    return lambda: json.loads(output_of(*line, in_flight, zk.seconds, RECORDS))


def best_of(runs: list[Run]) -> Run:
    return lambda: max((run() for run in runs), key=lambda figures: figures["per_second"])


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench python", description=__doc__)
    parser.add_argument("words", nargs="*", help="measure only rows whose titles contain one")
    parser.add_argument("--seconds", type=float, default=1.5)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    os.environ["PYTHONPATH"] = str(ROOT / "bindings/python")
    os.environ["METASTORE_LIBRARY"] = str(servers.built("libmetastore.so.1"))

    table = Table(arguments.rounds, arguments.words)
    with servers.start("zookeeper", java="-Xms2g -Xmx2g", tickTime="2000") as zookeeper:
        zk = Clients(zookeeper, f"zk://{zookeeper.address()}", arguments.seconds)
        for work in "put", "get":
            kazoo = best_of([client("kazoo", work, width, zk) for width in KAZOO_IN_FLIGHT])
            ours = client("metastore", work, IN_FLIGHT, zk)
            table.compare(f"Python {work}s a second", ours, {"kazoo": kazoo})


if __name__ == "__main__":
    main()
