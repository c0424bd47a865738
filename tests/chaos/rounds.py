"""A round of chaos: workers and faults on one cluster, a migration, and the same on another."""

import concurrent.futures
import contextlib
import random
import subprocess
import threading
import time
from pathlib import Path
from typing import Any

from tests import harness as servers

from .faults import Nemesis
from .workers import PATIENCE, Workers, check, require_checker

WORKERS = 3
LOCKS = ("/locks/mutex", "/locks/resource")
SESSION_SECONDS = 4
# Long enough for a session to end, and for Oxia to replace a silent leader.
LONGEST_FAULT_SECONDS = 16
MOST_MIGRATION_TRIES = 60
# A ZooKeeper node that is cut off must be noticed within the length of a fault.
SETTINGS = {"zookeeper": {"syncLimit": "6", "initLimit": "12"}}


def migrate(source: str, target: str, nemesis: Nemesis, calm: threading.Event) -> int:
    """Starts again until it succeeds, as an operator would, and gives the number of tries."""
    line = [servers.command(), "--store", source, "--timeout", "10s", "--session-timeout", "6s"]
    for tries in range(1, MOST_MIGRATION_TRIES + 1):
        # Until the calm, the first coordinators are killed somewhere along their way.
        patience = random.uniform(0.2, 3) if tries < 4 and not calm.is_set() else PATIENCE
        start = [*line, "migrate", "start", "--to", target, "--drop-capability", "transactions"]
        try:
            done = subprocess.run(start, capture_output=True, text=True, timeout=patience)
            nemesis.note(f"migrate: {done.returncode} {done.stderr.splitlines()[-1:]}")
        except subprocess.TimeoutExpired:
            nemesis.note("migrate: killed")
        status = subprocess.run([*line, "--json", "migrate", "status"], capture_output=True)
        if b'"COMPLETED"' in status.stdout:
            return tries
        time.sleep(1)
    raise RuntimeError(f"the migration failed {MOST_MIGRATION_TRIES} times")


def lacking(lines: list[dict[str, Any]], since: int, transfers: bool) -> set[str]:
    """What a worker has not yet done with success after `since`, going by its history."""
    succeeded = {line["id"] for line in lines if line.get("outcome") == "ok"}
    done = {
        line["kind"] if line["kind"] in ("write", "transfer") else f"{line['kind']} {line['key']}"
        for line in lines
        if line.get("call", 0) > since and line.get("id") in succeeded
    }
    needed = {"write", *(f"{kind} {lock}" for kind in ("hold", "guarded") for lock in LOCKS)}
    return (needed | {"transfer"} if transfers else needed) - done


def await_progress(workers: Workers, kind: str, patience: float = PATIENCE) -> None:
    """Every worker must write, hold each lock, write under it, and except on Oxia, transfer.

    A round asks this on its first backend and again on its second, so it cannot pass on one that
    refuses every guarded write.
    """
    since = time.monotonic_ns()
    deadline = time.monotonic() + patience
    for worker in workers.running:
        while missing := lacking(workers.lines(worker), since, transfers=kind != "oxia"):
            if time.monotonic() > deadline or worker.poll() is not None:
                raise RuntimeError(f"worker {worker.args!r} never got to: {sorted(missing)}")
            time.sleep(0.5)


def keep_logs(system: servers.Server, stem: Path) -> None:
    for node in range(system.nodes):
        Path(f"{stem}{node}.log").write_text(system.log(node))


def run(source_kind: str, target_kind: str, seconds: float, seed: int, folder: Path) -> Any:
    """Leaves the histories, faults.log and the servers' logs in `folder`, and gives a summary."""
    require_checker()
    with contextlib.ExitStack() as stack:
        source, target = (
            stack.enter_context(servers.start(kind, 3, links="relayed", **SETTINGS.get(kind, {})))
            for kind in (source_kind, target_kind)
        )
        stack.callback(keep_logs, source, folder / "source")
        stack.callback(keep_logs, target, folder / "target")
        first, second = source.new_url(), target.new_url()
        workers = stack.enter_context(Workers(folder, SESSION_SECONDS))
        nemesis = Nemesis(
            workers, first, seed, stack.enter_context((folder / "faults.log").open("w"))
        )
        nemesis.systems = [source, target]
        for _ in range(WORKERS):
            workers.add(first)
        await_progress(workers, source_kind)

        longest = min(LONGEST_FAULT_SECONDS, max(seconds / 8, SESSION_SECONDS + 2))
        began = time.monotonic()
        calm = threading.Event()
        move_ended: list[int] = []
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            moving = None
            while (passed := time.monotonic() - began) < seconds or not moving:
                if not moving and passed >= seconds / 2:
                    move_began = time.monotonic_ns()
                    moving = pool.submit(migrate, first, second, nemesis, calm)
                    moving.add_done_callback(lambda _: move_ended.append(time.monotonic_ns()))
                victims = (
                    [source] if not moving else [target] if moving.done() else [source, target]
                )
                nemesis.strike(nemesis.random.choice(victims), longest)
                time.sleep(nemesis.random.uniform(0.5, longest / 3))
            calm.set()
            tries = moving.result()

        # One more worker knows only the target, so all that it reads must be there.
        workers.add(second)
        await_progress(workers, target_kind)
        workers.finish()
        for system in nemesis.systems:
            nemesis.inspect(system)
        # A worker that was stopped or cut off reads from the source until its session ends.
        source_left = move_ended[0] + SESSION_SECONDS * 10**9
        in_use = {source: (0, source_left), target: (move_began, time.monotonic_ns())}
        spans = [in_use[system] for system in in_use if nemesis.has_diverged(system)]
    diverged = (spans[0][0], spans[-1][1]) if spans else None
    summary = {**check(folder, diverged), "faults": dict(nemesis.counts), "migration_tries": tries}
    return {**summary, "diverged_servers": sorted(nemesis.diverged)}
