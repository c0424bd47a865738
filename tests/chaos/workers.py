"""Runs worker.cc, and has the checker judge what the workers saw."""

import json
import subprocess
from pathlib import Path
from typing import Any, Self

from tests import harness as servers
from tests.harness.base import ROOT

CHECKER = ROOT / "build/chaos-check"
PATIENCE = 120


def require_checker() -> None:
    if not CHECKER.exists():
        raise servers.MissingProgram(f"{CHECKER} needs Go; ./dev chaos and .ci/run build it")


def check(folder: Path, diverged: tuple[int, int] | None = None) -> dict[str, Any]:
    """The checker's summary of the histories in `folder`.

    `diverged` is the time in which a replica that reported wrong data may have served the workers.
    """
    line = [str(each) for each in (CHECKER, folder, *(diverged or ()))]
    done = subprocess.run(line, stdout=subprocess.PIPE, check=False)
    if done.returncode not in (0, 1):
        raise RuntimeError(f"the checker could not read {folder}")
    summary: dict[str, Any] = json.loads(done.stdout)
    return summary


class Workers:
    """Each process that it starts leaves a history in `folder`."""

    def __init__(self, folder: Path, session_seconds: int) -> None:
        self.folder = folder
        self.session_seconds = session_seconds
        self.running: list[subprocess.Popen[bytes]] = []
        self._histories: dict[int, Path] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self.running:
            worker.kill()
            worker.communicate()

    def add(self, url: str) -> "subprocess.Popen[bytes]":
        history = self.folder / f"w{len(list(self.folder.glob('*.jsonl')))}.jsonl"
        line = [str(servers.built("tests/chaos/worker")), url, history.stem]
        with history.open("xb") as output:
            worker = subprocess.Popen(
                [*line, str(self.session_seconds)], stdin=subprocess.PIPE, stdout=output
            )
        self.running.append(worker)
        self._histories[worker.pid] = history
        return worker

    def kill(self, worker: "subprocess.Popen[bytes]") -> None:
        if worker.poll() is not None:
            raise RuntimeError(f"{self._histories[worker.pid]} ended with {worker.returncode}")
        self.running.remove(worker)
        worker.kill()
        worker.communicate()

    def lines(self, worker: "subprocess.Popen[bytes]") -> list[dict[str, Any]]:
        whole = self._histories[worker.pid].read_text().split("\n")[:-1]
        return [json.loads(line) for line in whole]

    def finish(self) -> None:
        """Lets each read every register and exit."""
        while self.running:
            worker = self.running[-1]
            worker.communicate(timeout=PATIENCE)
            self.running.pop()
            if worker.returncode != 0:
                raise RuntimeError(f"{self._histories[worker.pid]} ended with {worker.returncode}")
