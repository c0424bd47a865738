"""`./dev demo`: three workers hold locks and write while their store moves from ZooKeeper to Oxia.

It exits non-zero unless the target has every acknowledged write, and every lock kept its holder.
"""

import contextlib
import json
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable

from tests import harness as servers

NAMES = ("ada", "bo", "cy")
STARTED = time.monotonic()


def say(text: str) -> None:
    print(f"{time.monotonic() - STARTED:5.1f}s  {text}", flush=True)


def wait_for(what: str, condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 45
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(f"FAILED: gave up waiting for {what}")
        time.sleep(0.1)


def metastore(url: str, *words: str) -> list[dict]:
    line = [servers.command(), "--store", url, "--json", *words]
    result = subprocess.run(line, capture_output=True, text=True, timeout=180)
    if result.returncode != 0:
        sys.exit(f"FAILED: metastore {' '.join(words)}\n{result.stderr}")
    return [json.loads(reply) for reply in result.stdout.splitlines()]


def lock_holders(url: str) -> dict[str, list[str]]:
    (reply,) = metastore(url, "locks", "/locks")
    return {lock["path"]: lock["holders"] for lock in reply["locks"]}


class Worker:
    """A process of examples/demo_worker.cc, and what it has reported."""

    def __init__(self, url: str, name: str) -> None:
        self.name = name
        self.acknowledged: list[int] = []
        self.failures = 0
        self.lock_states: list[str] = []
        self.token = 0
        line = [str(servers.built("examples/demo_worker")), url, name]
        self.process = subprocess.Popen(line, stdout=subprocess.PIPE, text=True)
        self._reader = threading.Thread(target=self._read)
        self._reader.start()

    def _read(self) -> None:
        assert self.process.stdout
        for event, number in map(str.split, self.process.stdout):
            if event == "acknowledged":
                self.acknowledged.append(int(number))
            elif event == "failed":
                self.failures += 1
            else:
                self.token = int(number)
                self.lock_states.append(event)

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
        self._reader.join()


def let_them_write(workers: list[Worker]) -> None:
    goals = {worker: len(worker.acknowledged) + 50 for worker in workers}
    wait_for("writes", lambda: all(len(each.acknowledged) >= goals[each] for each in workers))
    counts = ", ".join(f"{each.name} {len(each.acknowledged)}" for each in workers)
    say(f"  writes acknowledged so far: {counts}")


def lose_session(url: str, worker: Worker) -> None:
    token = worker.token
    say(f"Freezing {worker.name} until ZooKeeper expires its session.")
    worker.process.send_signal(signal.SIGSTOP)
    wait_for("the expiry", lambda: f"/locks/{worker.name}" not in lock_holders(url))
    say(f"  its lock record is gone; waking {worker.name}")
    worker.process.send_signal(signal.SIGCONT)
    wait_for("the lock to heal with a larger token", lambda: worker.token > token)
    say(f"  {worker.name} healed by itself; its fencing token rose from {token} to {worker.token}")


def demo(cleanup: contextlib.ExitStack) -> bool:
    say("Starting ZooKeeper and an Oxia-protocol server.")
    zookeeper = cleanup.enter_context(servers.start("zookeeper"))
    oxia = cleanup.enter_context(servers.start("serve", data=""))
    source, target = zookeeper.url("demo"), oxia.url("demo")

    say(f"Starting three workers on {source}. Each holds a lock and writes.")
    workers = []
    for name in NAMES:
        workers.append(Worker(source, name))
        cleanup.callback(workers[-1].stop)
    let_them_write(workers)
    lose_session(source, workers[1])
    let_them_write(workers)

    before = {each: (len(each.lock_states), each.failures) for each in workers}
    say(f"Moving them all: metastore migrate start --to {target}")
    (report,) = metastore(source, "migrate", "start", "--to", target)
    say(f"  moved {report['records']} records; writes waited for {report['pause_ms']} ms")
    let_them_write(workers)
    say("Killing ZooKeeper.")
    zookeeper.kill()
    let_them_write(workers)

    say("Counting on the Oxia server.")
    holders = lock_holders(target)
    kept = sum(
        holders.get(f"/locks/{each.name}") == [each.name]
        and set(each.lock_states[before[each][0] :]) <= {"held"}
        for each in workers
    )
    for worker in workers:
        worker.stop()
    failed = sum(each.failures - before[each][1] for each in workers)
    expected = {f"/data/{w.name}/{n}": str(n) for w in workers for n in w.acknowledged}
    found = {line.get("path"): line.get("value") for line in metastore(target, "dump", "/data")}
    lost = len(expected.items() - found.items())
    say(f"  {len(expected)} writes acknowledged, {lost} lost; {failed} failed since the move began")
    say(f"  {kept} of {len(workers)} locks kept their holder")
    return lost == 0 and failed == 0 and kept == len(workers)


def main(story: Callable[[contextlib.ExitStack], bool]) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with contextlib.ExitStack() as cleanup:
            succeeded = story(cleanup)
    except KeyboardInterrupt:
        return 130
    say("OK" if succeeded else "FAILED")
    return 0 if succeeded else 1


if __name__ == "__main__":
    sys.exit(main(demo))
