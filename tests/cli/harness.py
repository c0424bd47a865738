"""Runs the built command as a user would."""

import contextlib
import json
import os
import select
import signal
import subprocess
import tempfile
import time
import unittest
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tests import harness as servers

PATIENCE = 60


def wait_for(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        if time.monotonic() > deadline:
            raise AssertionError("the condition never held")
        time.sleep(0.05)


class Output:
    """Reads a pipe or a terminal, with a deadline."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._unread = b""

    def until(self, marker: bytes) -> bytes:
        deadline = time.monotonic() + PATIENCE
        while marker not in self._unread:
            more = b""
            if select.select([self._descriptor], [], [], max(0, deadline - time.monotonic()))[0]:
                with contextlib.suppress(OSError):
                    more = os.read(self._descriptor, 65536)
            if not more:
                raise AssertionError(f"{marker!r} did not come after {self._unread!r}")
            self._unread += more
        before, _, self._unread = self._unread.partition(marker)
        return before


class Running:
    """A command in the background."""

    def __init__(self, process: "subprocess.Popen[bytes]") -> None:
        assert process.stdout and process.stderr
        self.process = process
        self.output = Output(process.stdout.fileno())
        self.errors = Output(process.stderr.fileno())

    def line(self) -> str:
        return self.output.until(b"\n").decode()

    def reply(self) -> Any:
        return json.loads(self.line())

    def event(self, name: str) -> Any:
        """Skips to the next event with this name."""
        while (reply := self.reply())["event"] != name:
            pass
        return reply

    def send(self, line: str) -> None:
        assert self.process.stdin
        self.process.stdin.write(line.encode() + b"\n")

    def wait(self) -> int:
        return self.process.wait(PATIENCE)

    def interrupt(self, number: int = signal.SIGINT) -> int:
        self.process.send_signal(number)
        return self.wait()


class CommandTest(unittest.TestCase):
    """Each test has an empty store in $METASTORE_URL, so none can reach the default one."""

    kind: str | None = "serve"
    server: servers.Server

    @classmethod
    def setUpClass(cls) -> None:
        if cls.kind:
            cls.server = cls.enterClassContext(servers.start(cls.kind))

    def setUp(self) -> None:
        self.url = self.server.new_url() if self.kind else "memory:"
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def environment(self) -> dict[str, str]:
        terminal = {"TERM": "xterm", "LC_ALL": "C.UTF-8"}
        return {**os.environ, **terminal, "METASTORE_URL": self.url, "HOME": str(self.folder)}

    def call(
        self, *words: str, code: int = 0, stdin: bytes = b""
    ) -> "subprocess.CompletedProcess[bytes]":
        result = subprocess.run(
            [servers.command(), *words],
            input=stdin,
            capture_output=True,
            env=self.environment(),
            timeout=PATIENCE,
        )
        self.assertEqual(result.returncode, code, f"{words}: {result.stderr!r}")
        return result

    def text(self, *words: str, **how: Any) -> str:
        return self.call(*words, **how).stdout.decode()

    def json(self, *words: str, **how: Any) -> Any:
        return json.loads(self.text("--json", *words, **how))

    def error(self, code: int, *words: str, **how: Any) -> str:
        """Expects a failure with nothing on standard output, and gives its message."""
        result = self.call(*words, code=code, **how)
        self.assertEqual(result.stdout, b"")
        return result.stderr.decode()

    def spawn(self, *words: str, **streams: Any) -> "subprocess.Popen[bytes]":
        line = [servers.command(), *words]
        process = subprocess.Popen(line, env=self.environment(), bufsize=0, **streams)
        self.enterContext(process)
        self.addCleanup(process.kill)
        return process

    def start(self, *words: str) -> Running:
        pipe = subprocess.PIPE
        return Running(self.spawn(*words, stdin=pipe, stdout=pipe, stderr=pipe))

    def on_terminal(self, *words: str) -> "tuple[subprocess.Popen[bytes], int, Output]":
        """The process, the descriptor to type on, and the screen."""
        ours, its = os.openpty()
        self.addCleanup(os.close, ours)
        process = self.spawn(*words, stdin=its, stdout=its, stderr=its, process_group=0)
        os.close(its)
        return process, ours, Output(ours)

    def unreachable(self, scheme: str) -> str:
        port = self.enterContext(servers.reserve_port()).getsockname()[1]
        return f"{scheme}://127.0.0.1:{port}"
