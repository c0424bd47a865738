"""`./dev bench migration`: how long writers wait while a service moves from ZooKeeper to Oxia.

The peer is the same move with --offline, which copies everything during the pause as Pulsar does.
"""

import argparse
import time
from typing import Any

from tests import harness as servers

from . import service

RATE = 1000


def measure(target_kind: str, records: int, locks: int, offline: bool) -> dict[str, Any]:
    # The JVM's optimising compiler is on, and ticks are of the usual length. No snapshot falls in
    # the run: with them, on one disk with the log, writers also stall outside the pause.
    zookeeper = servers.start(
        "zookeeper", java="-Xms4g -Xmx4g -Xmn256m", tickTime="2000", snapCount="10000000"
    )
    with zookeeper, servers.start(target_kind) as oxia:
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
    row = {**report, **findings}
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
    small = measure(target, records // 10, 1000, offline=False)["longest_wait_ms"]
    measure(target, records // 10, 20_000, offline=False)
    live = measure(target, records, 1000, offline=False)["longest_wait_ms"]
    offline = measure(target, records, 1000, offline=True)["longest_wait_ms"]
    print(f"\nThe longest wait is 1/{offline / live:.0f} of that with --offline,", end=" ")
    print(f"and {live / small:.2f} times that with a tenth of the records.")


if __name__ == "__main__":
    main()
