"""`./dev demo pulsar`: a real broker and bookie move from ZooKeeper to Oxia while messages flow.

It exits non-zero if a message is lost, doubled, or delivered after its transaction was aborted.
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

from examples.demo import main, metastore, say
from tests import harness as servers
from tests.harness import pulsar

from .tally import Tally

PATIENCE_SECONDS = 180
BROKER_SETTINGS = {
    "transactionCoordinatorEnabled": "true",
    "transactionCoordinatorScalableTopicsParallelism": "1",
    "transactionCoordinatorScalableTopicsTimeoutSweepIntervalSeconds": "1",
    # Short ledgers keep the broker writing to its store all the time.
    "managedLedgerMaxEntriesPerLedger": "50",
    "managedLedgerMinLedgerRolloverTimeMinutes": "0",
}


def spawn(cleanup: contextlib.ExitStack, line: list[str]) -> subprocess.Popen[str]:
    pipe = subprocess.PIPE
    process = subprocess.Popen(line, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, text=True)
    cleanup.enter_context(process)
    cleanup.callback(process.kill)
    return process


class Traffic:
    """A process of Traffic.java, and what it has reported."""

    def __init__(self, cleanup: contextlib.ExitStack, broker: pulsar.Server) -> None:
        source = str(Path(__file__).with_name("Traffic.java"))
        self._process = spawn(cleanup, pulsar.java(source, broker.url(), broker.admin_url()))
        self._broker = broker
        self._events: list[list[str]] = []
        self._log: list[str] = []
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self) -> None:
        assert self._process.stdout
        for line in self._process.stdout:
            if line.startswith("= "):
                self._events.append(line.split()[1:])
            else:
                self._log.append(line)

    def tally(self) -> Tally:
        return Tally(list(self._events))

    def wait_for(self, what: str, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            if time.monotonic() > deadline or self._process.poll() is not None:
                logs = f"{self._broker.log()[-4000:]}\n{''.join(self._log)[-4000:]}"
                sys.exit(f"{logs}\nFAILED: gave up waiting for {what}")
            time.sleep(0.2)

    def tell(self, command: str) -> None:
        done = self._events.count(["done", command])
        print(command, file=self._process.stdin, flush=True)
        self.wait_for(f"'{command}'", lambda: self._events.count(["done", command]) > done)

    def let_it_flow(self) -> None:
        """Waits for more messages of each kind, and until the live consumers have them."""
        kinds = [("accepted", "classic"), ("accepted", "scalable"), ("aborted", "scalable")]
        goals = {kind: self.tally().count(*kind) + 10 for kind in kinds}
        self.wait_for("sends", lambda: all(self.tally().count(*k) >= goals[k] for k in kinds))
        classic, committed, aborted = (self.tally().count(*kind) for kind in kinds)
        self.catch_up("live")
        say(f"  so far {classic} classic, {committed} committed and {aborted} aborted messages")

    def catch_up(self, reader: str) -> None:
        due = self.tally().awaited_by(reader)
        what = f"the {reader} consumers to receive every message"
        self.wait_for(what, lambda: due <= self.tally().named("received", reader))


def refusal(url: str, *words: str) -> dict[str, list[str]]:
    """The reply of a command that must say no."""
    line = [servers.command(), "--store", url, "--json", *words]
    result = subprocess.run(line, capture_output=True, text=True, timeout=PATIENCE_SECONDS)
    if result.returncode != 4:
        sys.exit(f"FAILED: metastore {' '.join(words)} did not refuse\n{result.stderr}")
    return dict(json.loads(result.stdout))


def start_bridge(cleanup: contextlib.ExitStack, source: str) -> subprocess.Popen[str]:
    bridge = spawn(cleanup, [servers.command(), "--store", source, "--json", "migrate", "bridge"])
    assert bridge.stdout
    if "waiting" not in (line := bridge.stdout.readline()):
        sys.exit(f"FAILED: metastore migrate bridge\n{line}")
    return bridge


def next_transaction(url: str) -> int:
    (record,) = metastore(url, "get", "/txn/tc-seq/0")
    return int(json.loads(record["value"])["next"])


def is_applied(url: str, first: int) -> bool:
    """Whether the broker has applied the end of each transaction from `first` on."""
    (listing,) = metastore(url, "ls", "/txn/op")
    return all(int(name.split("_")[1].split("-")[0]) < first for name in listing["children"])


def count(traffic: Traffic) -> bool:
    say("Reading every topic again from its start, and counting.")
    traffic.tell("replay")
    traffic.catch_up("replay")
    traffic.catch_up("live")
    traffic.tell("find")
    tally = traffic.tally()
    faults = {
        "lost": tally.lost(),
        "doubled": tally.doubled,
        "delivered after an abort": tally.uncommitted(),
    }
    accepted, aborted = len(tally.named("accepted")), len(tally.named("aborted"))
    say(f"  {accepted} messages accepted and {aborted} aborted")
    for fault, names in faults.items():
        say(f"  {len(names)} {fault} {' '.join(sorted(names)[:10])}".rstrip())
    found = len(tally.named("found"))
    say(f"  {found} of 2 scalable topics found by a property")
    return not any(faults.values()) and found == 2


def demo(cleanup: contextlib.ExitStack) -> bool:
    real = sys.argv[1:] != ["serve"] and (os.environ.get("OXIA_BIN") or shutil.which("oxia"))
    say(f"Starting ZooKeeper, {'Oxia' if real else 'metastore serve'}, a bookie and a broker.")
    zookeeper = cleanup.enter_context(servers.start("zookeeper"))
    oxia = cleanup.enter_context(servers.start("oxia" if real else "serve", shards="4"))
    source, target = f"zk://{zookeeper.address()}", oxia.url("default")
    broker = cleanup.enter_context(servers.start("pulsar", 1, store=source, **BROKER_SETTINGS))
    assert isinstance(broker, pulsar.Server)

    say("Sending to a classic topic, and in transactions to a scalable one. Two more stay open.")
    traffic = Traffic(cleanup, broker)
    for command in ("listen", "hold", "flow"):
        traffic.tell(command)
    traffic.let_it_flow()

    say(f"metastore migrate plan --to {target}")
    for blocker in refusal(source, "migrate", "plan", "--to", target)["blockers"]:
        say(f"  no-go: {blocker}")
    say("metastore migrate bridge &")
    bridge = start_bridge(cleanup, source)
    say(f"metastore migrate start --to {target} --max-pause 60s")
    (report,) = metastore(source, "migrate", "start", "--to", target, "--max-pause", "60s")
    say(f"  moved {report['records']} records; writes paused for {report['pause_ms']} ms")
    traffic.let_it_flow()
    first_after_move = next_transaction(target)
    say("Aborting one of the open transactions, committing the other, and splitting their topic.")
    traffic.tell("release")
    traffic.let_it_flow()
    traffic.tell("split")

    say("metastore migrate retire")
    for client in refusal(source, "migrate", "retire")["clients"]:
        say(f"  not yet: {client}")
    say("Restarting the broker and the bookie with the new URL.")
    # On any store, a broker that stops forgets acknowledgements that it has yet to apply.
    traffic.tell("rest")
    traffic.catch_up("live")
    traffic.wait_for("the last transactions", lambda: is_applied(target, first_after_move))
    broker.redeploy(target)
    metastore(source, "migrate", "retire")
    say("  retire agrees; stopping the bridge, and killing ZooKeeper")
    bridge.terminate()
    if bridge.wait(PATIENCE_SECONDS) != 0:
        sys.exit(f"FAILED: the bridge ended with code {bridge.returncode}")
    zookeeper.kill()
    traffic.tell("flow")
    traffic.let_it_flow()
    traffic.tell("rest")
    return count(traffic)


if __name__ == "__main__":
    try:
        sys.exit(main(demo))
    except servers.MissingProgram as missing:
        sys.exit(f"FAILED: {missing}")
