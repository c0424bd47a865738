"""What all kinds of server share: ports, folders, processes and faults."""

import abc
import concurrent.futures
import itertools
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import unittest
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    from .links import Links

HOST = "127.0.0.1"
ROOT = Path(__file__).resolve().parents[2]

# A server dies with the thread that started it, so one long-lived thread starts them all.
_SPAWNER = concurrent.futures.ThreadPoolExecutor(max_workers=1)


class MissingProgram(unittest.SkipTest):
    """An optional program is not installed, so the tests that need it are skipped by name."""


def built(name: str) -> Path:
    """A file in the build folder, which is $METASTORE_BUILD or else build/debug."""
    path = ROOT / os.environ.get("METASTORE_BUILD", "build/debug") / name
    if not path.exists():
        raise FileNotFoundError(f"{path} is not built; ./dev test builds it")
    return path


def command() -> str:
    """The path of the `metastore` command."""
    return str(built("cli/metastore"))


def reserve_port() -> socket.socket:
    """Holds a loopback port that refuses connections until a server listens on it.

    The kernel hands the port to nobody else while the socket is open, yet a server that sets
    SO_REUSEADDR can bind it. So parallel tests never collide, even across a restart.
    """
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((HOST, 0))
    return holder


class Server(abc.ABC):
    """One system of one or more nodes, numbered from 0. A fault without a node hits them all."""

    start_seconds = 90

    def __init__(self, nodes: int, settings: dict[str, str]) -> None:
        self.nodes = nodes
        self.settings = settings
        self.folder = Path(tempfile.mkdtemp(prefix="metastore-"))
        self._ports: dict[tuple[int, str], socket.socket] = {}
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._frozen: set[int] = set()
        self._stores = itertools.count(1)
        self.links: Links | None = None

    # What a kind defines.

    @abc.abstractmethod
    def command_line(self, node: int) -> list[str]:
        """Writes the node's files and returns its command. It is called again at each restart."""

    @abc.abstractmethod
    def url(self, name: str) -> str:
        """The URL of the store (chroot, namespace or prefix) with this name."""

    def serves(self, node: int) -> bool:
        """Whether the node is ready for clients. An OSError means not yet."""
        with socket.create_connection((HOST, self.port(node)), timeout=2):
            return True

    def leads(self, node: int) -> bool:
        """Whether the node is the leader. An OSError means no."""
        return self.nodes == 1

    def diverged(self, node: int) -> bool:
        """Whether the node itself has found that its data differ from its leader's."""
        return False

    # Addresses.

    def port(self, node: int = 0, purpose: str = "client") -> int:
        """The same free port each time for one node and purpose."""
        if (node, purpose) not in self._ports:
            self._ports[node, purpose] = reserve_port()
        return int(self._ports[node, purpose].getsockname()[1])

    def address(self, node: int = 0, purpose: str = "client") -> str:
        return f"{HOST}:{self.port(node, purpose)}"

    def front(self, node: int = 0, purpose: str = "client") -> str:
        """Where clients and other nodes reach that address: through `links`, if there are any."""
        if self.links is None:
            return self.address(node, purpose)
        return self.links.front(node, purpose, HOST, self.port(node, purpose))

    def hold(self) -> None:
        """Holds back all that goes through `links`, until `release`."""
        assert self.links
        self.links.cut(lambda _: True)

    def release(self, reset: int = 0) -> None:
        """Delivers what was held back, or with `reset` closes its connections."""
        assert self.links
        self.links.heal(bool(reset))

    def addresses(self) -> str:
        """Where clients reach each node, joined by commas."""
        return ",".join(self.front(node) for node in range(self.nodes))

    def pid(self, node: int = 0) -> int:
        return self._processes[node].pid

    def node_folder(self, node: int = 0) -> Path:
        folder = self.folder / f"node{node}"
        folder.mkdir(exist_ok=True)
        return folder

    def new_url(self) -> str:
        """The URL of an empty store."""
        return self.url(f"store{next(self._stores)}")

    def leader(self) -> int:
        """Waits until one of the running nodes leads, and returns it."""
        leaders: list[int] = []

        def elected() -> bool:
            leaders[:] = [node for node in self._awake() if _holds(self.leads, node)]
            return len(leaders) == 1

        self.wait_until(elected, "a leader")
        return leaders[0]

    # Life and faults.

    def start(self) -> None:
        self.restart()

    def restart(self, node: int | None = None) -> None:
        """Starts dead nodes with their data and ports, and waits until they serve.

        It does not wait while too few nodes run to make a majority.
        """
        dead = [each for each in self._chosen(node) if each not in self._processes]
        for each in dead:
            self._spawn(each)
        if 2 * len(self._awake()) > self.nodes:
            self.wait_until(lambda: all(_holds(self.serves, each) for each in dead), "the start")

    def kill(self, node: int | None = None) -> None:
        for each in self._chosen(node):
            if process := self._processes.pop(each, None):
                process.kill()
                process.wait()
            self._frozen.discard(each)

    def freeze(self, node: int | None = None) -> None:
        """Stops answering, with the sockets open."""
        for each in set(self._chosen(node)) & set(self._awake()):
            self._processes[each].send_signal(signal.SIGSTOP)
            os.waitid(os.P_PID, self._processes[each].pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
            self._frozen.add(each)

    def thaw(self, node: int | None = None) -> None:
        for each in set(self._chosen(node)) & self._frozen:
            self._processes[each].send_signal(signal.SIGCONT)
            self._frozen.remove(each)

    def stop(self) -> None:
        """Kills every node and deletes its data."""
        for node in list(self._processes):
            self.kill(node)
        if self.links:
            self.links.close()
        for holder in self._ports.values():
            holder.close()
        shutil.rmtree(self.folder, ignore_errors=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def log(self, node: int = 0) -> str:
        return (self.node_folder(node) / "output.log").read_text(errors="replace")

    def wait_until(self, condition: Callable[[], bool], what: str) -> None:
        """Polls `condition`, and fails with the logs if a node exits or the wait is too long."""
        deadline = time.monotonic() + self.start_seconds
        while not condition():
            exited = [node for node, each in self._processes.items() if each.poll() is not None]
            if exited or time.monotonic() > deadline:
                logs = "\n".join(self.log(node)[-2000:] for node in exited or self._processes)
                cause = f"node {exited[0]} exited" if exited else "timed out"
                raise RuntimeError(f"{type(self).__module__}: waiting for {what}: {cause}\n{logs}")
            time.sleep(0.05)

    def _chosen(self, node: int | None) -> list[int]:
        return list(range(self.nodes)) if node is None else [node]

    def _awake(self) -> list[int]:
        return [node for node in self._processes if node not in self._frozen]

    def _spawn(self, node: int) -> None:
        # The kernel kills the node if this process dies, however it dies.
        line = ["setpriv", "--pdeathsig", "KILL", *self.command_line(node)]
        folder = self.node_folder(node)
        with (folder / "output.log").open("ab") as log:
            self._processes[node] = _SPAWNER.submit(
                lambda: subprocess.Popen(
                    line, cwd=folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log
                )
            ).result()


def _holds(probe: Callable[[int], bool], node: int) -> bool:
    try:
        return probe(node)
    except OSError:
        return False
