"""`./dev bench peers`: this library and other clients, in turn on one real server."""

import argparse
import contextlib
import os
import sys
from pathlib import Path

from tests import harness as servers
from tests.harness.java import recent_java
from tests.harness.zookeeper import CURATOR_CLASS_PATH

from .clients import Clients, JavaPeer, Run, java_peer
from .table import Table

IN_FLIGHT = 1000
LOCKS = 20_000
MUTEXES = 1000
# The best of those tried, from none to the default of 5 ms.
GO_LINGER = "2ms"
# Up to 16 are no faster.
ETCD_CONNECTIONS = 1


def on_zookeeper(table: Table, zk: Clients, curator: JavaPeer, pulsar: JavaPeer | None) -> None:
    def with_pulsar(work: str, width: int) -> dict[str, Run]:
        return {"Pulsar": pulsar(zk, work, width)} if pulsar else {}

    peers = {
        "Curator": curator(zk, "put", IN_FLIGHT),
        "C, 100 a request": zk.c("put", IN_FLIGHT, 100),
    }
    if last := table.compare(
        "ZooKeeper puts a second", zk.ours("put"), peers | with_pulsar("put", IN_FLIGHT)
    ):
        table.row("Peak MB under that load", "peak_mb", (last[0],), "Curator", (last[1],))
    peers = {"Curator": curator(zk, "conflict", IN_FLIGHT)}
    table.compare("ZooKeeper puts, one conflict in ten", zk.ours("conflict"), peers)
    peers = {"Curator": curator(zk, "txn", IN_FLIGHT)}
    table.compare("Transactions of four writes", zk.ours("txn"), peers)
    peers = {"Curator": curator(zk, "get", IN_FLIGHT), **with_pulsar("get", IN_FLIGHT)}
    table.compare("ZooKeeper gets a second", zk.ours("get"), peers)
    for work in "put", "get":
        peers = {"C": zk.c(work, 1), **with_pulsar(work, 1)}
        alone = zk.ours(work, "--in-flight", 1)
        table.compare(f"One ZooKeeper {work}, p50 µs", alone, peers, "p50_us")
    for title, sessions in ("Mutex cycles a second", 1), ("Hand-offs among 8 sessions", 8):
        peers = {"Curator": curator(zk, "mutex", sessions)}
        table.compare(title, zk.ours("mutex", "--sessions", sessions), peers)
    peers = {"Curator": curator(zk, "mutexes", MUTEXES)}
    table.compare("Cycles on 1,000 mutexes at once", zk.scale("mutexes", MUTEXES), peers)
    peers = {"Curator's creates": curator(zk, "create", IN_FLIGHT)}
    table.compare("Locks recovered a second", zk.recovery(LOCKS), peers)


def against_ourselves(table: Table, zk: Clients) -> None:
    cached = zk.ours("cached", "--records", 1)
    table.compare(
        "Cached gets a second", cached, {"ours, from the server": zk.ours("get", "--in-flight", 1)}
    )
    both = zk.ours("cached", "--records", 1, "--threads", 2)
    table.compare("Cached gets on two threads", both, {"ours, on one": cached})
    many = zk.ours("put", "--records", 100_000)
    table.compare("Puts among 100,000 records", many, {"ours, 10,000": zk.ours("put")})
    for title, work in (
        ("Puts among 20,000 watches", "watches"),
        ("Cycles among 20,000 locks", "locks"),
    ):
        table.compare(title, zk.scale(work, LOCKS), {"ours, 2,000": zk.scale(work, LOCKS // 10)})


def on_oxia(table: Table, oxia: Clients, pulsar: JavaPeer | None) -> None:
    for work in "put", "get":
        peers = {"Pulsar": pulsar(oxia, work, IN_FLIGHT)} if pulsar else {}
        with contextlib.suppress(FileNotFoundError):
            peers["Go"] = oxia.go(work, IN_FLIGHT, GO_LINGER)
        table.compare(f"Oxia {work}s a second", oxia.ours(work), peers)
    for work in "put", "get":
        peers = {"Pulsar": pulsar(oxia, work, 1)} if pulsar else {}
        table.compare(
            f"One Oxia {work}, p50 µs", oxia.ours(work, "--in-flight", 1), peers, "p50_us"
        )
    few = {"ours, 20": oxia.idle(20)}
    table.compare("200 idle Oxia clients, CPU µs a second", oxia.idle(200), few, "cpu_us")


def on_etcd(table: Table, etcd: Clients) -> None:
    for work in "put", "get":
        peers: dict[str, Run] = {}
        with contextlib.suppress(FileNotFoundError):
            peers["Go"] = etcd.go(work, IN_FLIGHT, ETCD_CONNECTIONS)
        table.compare(f"etcd {work}s a second", etcd.ours(work), peers)


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench peers", description=__doc__)
    parser.add_argument("words", nargs="*", help="measure only rows whose titles contain one")
    parser.add_argument("--seconds", type=float, default=1.5)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--chart", type=Path, help="draw the ratios in this SVG file")
    arguments = parser.parse_args()

    with contextlib.ExitStack() as stack:
        curator = stack.enter_context(java_peer("CuratorPeer", CURATOR_CLASS_PATH))
        pulsar = None
        if (class_path := os.environ.get("PULSAR_CLASSPATH")) and recent_java():
            pulsar = stack.enter_context(java_peer("PulsarPeer", class_path))
        else:
            print("Pulsar is left out: it needs Java 21 and Maven", file=sys.stderr)

        table = Table(arguments.rounds, arguments.words)
        with servers.start("zookeeper", java="-Xms2g -Xmx2g", tickTime="2000") as zookeeper:
            clients = Clients(zookeeper, f"zk://{zookeeper.address()}", arguments.seconds)
            on_zookeeper(table, clients, curator, pulsar)
            against_ourselves(table, clients)
        with servers.start("etcd") as etcd:
            on_etcd(table, Clients(etcd, f"etcd://{etcd.address()}", arguments.seconds))
        try:
            oxia = stack.enter_context(servers.start("oxia"))
        except servers.MissingProgram as missing:
            print(missing, file=sys.stderr)
        else:
            on_oxia(table, Clients(oxia, oxia.new_url(), arguments.seconds), pulsar)
    if arguments.chart:
        table.draw(arguments.chart)


if __name__ == "__main__":
    main()
