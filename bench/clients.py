"""The clients that `./dev bench peers` compares. A Run loads a server once, and gives figures."""

import contextlib
import json
import os
import signal
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from tests import harness as servers
from tests.harness.java import recent_java

RECORDS = 10_000
PATIENCE = 120
# Two intervals between heartbeats, with the default session timeout.
IDLE_SECONDS = 6
Figures = dict[str, float]
Run = Callable[[], Figures]


def output_of(*line: object, stdin: str = "") -> str:
    return subprocess.check_output(list(map(str, line)), input=stdin, text=True, timeout=PATIENCE)


class Clients:
    """This library and the native peers, on one server."""

    def __init__(self, server: servers.Server, url: str, seconds: float) -> None:
        self.server = server
        self.url = url
        self.seconds = seconds
        self._command = [servers.command(), "--store", url, "--json"]
        script = "".join(f"put /peer/{n} {'v' * 128}\n" for n in range(RECORDS))
        output_of(*self._command, "shell", stdin=script)

    def ours(self, work: str, *options: object) -> Run:
        # Paths are as long as the peers'.
        line = [*self._command, "bench", work, "--path", "/ours", "--duration", f"{self.seconds}s"]
        return self._run(*line, *options)

    def scale(self, work: str, count: int) -> Run:
        return self._run(servers.built("bench/scale"), self.url, work, count, self.seconds)

    def idle(self, stores: int) -> Run:
        return self._run(servers.built("bench/scale"), self.url, "idle", stores, IDLE_SECONDS)

    def recovery(self, locks: int) -> Run:
        """The holder is stopped until the server has ended its session."""
        line = [str(servers.built("bench/scale")), self.url, "recovery", str(locks), "4"]

        def swept() -> bool:
            return len(output_of(*self._command, "ls", "/scale-locks")) < 100

        def run() -> Figures:
            with subprocess.Popen(line, stdout=subprocess.PIPE) as holder:
                try:
                    os.waitid(os.P_PID, holder.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
                    self.server.wait_until(swept, "the session's end")
                    holder.send_signal(signal.SIGCONT)
                    figures: Figures = json.loads(holder.communicate(timeout=PATIENCE)[0])
                    return figures
                finally:
                    holder.kill()

        return run

    def c(self, work: str, in_flight: int, per_request: int = 1) -> Run:
        line = [servers.built("bench/c_peer"), self.server.address(), work, in_flight, per_request]
        return self._run(*line, self.seconds, RECORDS)

    def go(self, work: str, in_flight: int, setting: object) -> Run:
        """The setting is a linger for Oxia's client, and a number of connections for etcd's."""
        line = [servers.built("bench/go_peer"), self.url, work, in_flight]
        return self._run(*line, self.seconds, setting)

    @staticmethod
    def _run(*line: object) -> Run:
        # A peer may log before its figures.
        return lambda: json.loads(output_of(*line).splitlines()[-1])


JavaPeer = Callable[[Clients, str, int], Run]


@contextlib.contextmanager
def java_peer(name: str, class_path: str, *options: str) -> Iterator[JavaPeer]:
    """Compiles and starts a class in java/, with the newest Java at hand."""
    java = recent_java() or "java"
    sources = [Path(__file__).parent / f"java/{each}.java" for each in ("Peer", name)]
    with tempfile.TemporaryDirectory() as classes:
        output_of(f"{java}c", "-nowarn", "-proc:none", "-d", classes, "-cp", class_path, *sources)
        line = [java, *options, "-cp", f"{classes}:{class_path}", name]
        pipe = subprocess.PIPE
        with subprocess.Popen(line, stdin=pipe, stdout=pipe, text=True) as peer:

            def ask(clients: Clients, work: str, width: int) -> Figures:
                assert peer.stdin and peer.stdout
                print(clients.url, work, width, clients.seconds, file=peer.stdin, flush=True)
                answer = next(each for each in peer.stdout if each.startswith("= "))
                figures: Figures = json.loads(answer[2:])
                return figures

            yield lambda clients, work, width: lambda: ask(clients, work, width)
