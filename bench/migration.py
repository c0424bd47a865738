"""`./dev bench migration`: how long writers wait while a service moves from ZooKeeper to Oxia.

One peer is the same move with --offline, which copies everything during the pause as Pulsar does.
The other is `dump | restore`, which copies a store that nobody is using.
"""

import argparse
import subprocess
import time
from typing import Any

from tests import harness as servers

from . import service

RATE = 1000


def start_zookeeper() -> servers.Server:
    # The JVM's optimising compiler is on, and ticks are of the usual length. No snapshot falls in
    # the run: with them, on one disk with the log, writers also stall outside the pause.
    return servers.start(
        "zookeeper", java="-Xms4g -Xmx4g -Xmn256m", tickTime="2000", snapCount="10000000"
    )


def time_dump_and_restore(target_kind: str, records: int) -> float:
    with start_zookeeper() as zookeeper, servers.start(target_kind) as oxia:
        source, target = zookeeper.new_url(), oxia.new_url()
        service.fill(source, records)
        started = time.monotonic()
        line = [servers.command(), "--store", source, "dump"]
        with subprocess.Popen(line, stdout=subprocess.PIPE) as dump:
            line = [servers.command(), "--store", target, "restore"]
            subprocess.check_output(line, stdin=dump.stdout, timeout=service.PATIENCE)
        if dump.returncode != 0:
            raise RuntimeError(f"the dump of {source} failed")
        return time.monotonic() - started


def measure(target_kind: str, records: int, locks: int, offline: bool) -> dict[str, Any]:
    with start_zookeeper() as zookeeper, servers.start(target_kind) as oxia:
        source = zookeeper.new_url()
        service.fill(source, records)
        with service.Service(source, RATE, locks) as running:
            started = time.monotonic()
            options = ["--max-pause", "8m", *(["--offline"] if offline else [])]
            report = service.migrate(source, oxia.new_url(), *options)
            seconds = time.monotonic() - started
            # Locks look at their records again after the switch, which writers may feel.
            time.sleep(3)
            findings = running.finish()
    if faults := service.faults(findings, migrations=1, locks=locks):
        raise RuntimeError(f"the move was not clean: {faults}")
    row = {**report, **findings, "seconds": seconds}
    print(
        f"| {records:,} | {locks:,} | {'--offline' if offline else 'pre-copy'} | {seconds:.0f} s"
        f" | {row['pause_ms']:,.0f} ms | {row['longest_wait_ms']:,} ms | {row['peak_mb']} MB |",
        flush=True,
    )
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=1_000_000)
    parser.add_argument(
        "--target",
        choices=("oxia", "serve"),
        default="oxia",
        help="Oxia's own server, from $OXIA_BIN or the PATH, or `metastore serve`",
    )
    arguments = parser.parse_args()
    records, target = arguments.records, arguments.target

    print("| Records | Locks | Mode | Whole move | Pause | Longest wait | Coordinator |")
    print("|---:|---:|---|---:|---:|---:|---:|")
    small = measure(target, records // 10, 1000, offline=False)
    locked = measure(target, records // 10, 20_000, offline=False)
    live = measure(target, records, 1000, offline=False)
    offline = measure(target, records, 1000, offline=True)
    piped = time_dump_and_restore(target, records)
    wait = "longest_wait_ms"
    print(
        f"\nThe longest wait is 1/{offline[wait] / live[wait]:.0f} of that with --offline,"
        f" and {live[wait] / small[wait]:.2f} times that with a tenth of the records.\n"
        f"The pause with 20,000 locks is {locked['pause_ms'] / small['pause_ms']:.1f} times that"
        " with 1,000.\n"
        f"The whole move takes {live['seconds'] / piped:.1f} times the {piped:.0f} s of"
        " `dump | restore`."
    )


if __name__ == "__main__":
    main()
