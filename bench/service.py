"""Drives bench/service.cc and `metastore migrate`, for the benchmark and the tests."""

import json
import os
import subprocess
from typing import Any, Self

from tests import harness as servers

PATIENCE = 1200


def fill(url: str, records: int) -> None:
    line = [str(servers.built("bench/service")), "fill", url, str(records)]
    subprocess.run(line, check=True, timeout=PATIENCE)


def migrate(source: str, target: str, *options: str) -> dict[str, Any]:
    """The command's report, and its peak memory as `peak_mb`."""
    line = [servers.command(), "--store", source, "--json", "migrate", "start", "--to", target]
    # The service draws sequence numbers, but does not mind in which order their records appear.
    line += ["--drop-capability", "ordered_sequences"]
    with subprocess.Popen([*line, *options], stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode != 0:
        raise RuntimeError(f"the move from {source} to {target} failed: {output}")
    return {**json.loads(output), "peak_mb": usage.ru_maxrss // 1024}


class Service:
    """Writes, holds locks and queues, from the start of its `with` block until `finish`."""

    def __init__(self, url: str, rate: int, locks: int) -> None:
        line = [str(servers.built("bench/service")), "run", url, str(rate), str(locks)]
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(line, stdin=pipe, stdout=pipe, text=True)

    def __enter__(self) -> Self:
        assert self._process.stdout
        if self._process.stdout.readline() != "ready\n":
            raise RuntimeError("the service did not start")
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.wait()

    def finish(self) -> dict[str, Any]:
        """What the service found when it checked its writes and locks."""
        findings: dict[str, Any] = json.loads(self._process.communicate(timeout=PATIENCE)[0])
        return findings


def faults(findings: dict[str, Any], migrations: int, locks: int) -> dict[str, Any]:
    """The findings that are not as they should be after that many moves."""
    expected = {
        "migrations": migrations,
        "failed": 0,
        "lost": 0,
        "locks_kept": locks,
        "locks_stored": locks,
        "queue_in_order": True,
        "sequence_rises": True,
        # A version outlives one move, and no more.
        "version_matched_once": migrations == 1,
    }
    wrong = {key: findings[key] for key, value in expected.items() if findings[key] != value}
    return wrong if findings["acknowledged"] else {**wrong, "acknowledged": 0}
