"""Relays every connection to a system's nodes, so that links can be cut without privileges.

A relay listens on FRONT_HOST, which is loopback too, at the port of what it stands for.
"""

import contextlib
import dataclasses
import socket
import threading
from collections.abc import Callable

import psutil

FRONT_HOST = "127.0.0.2"


@dataclasses.dataclass
class Link:
    """One connection, to the port that `node` has for `purpose`."""

    node: int
    purpose: str
    origin: int
    # What its dialer sent last, for a rule that waits for one request.
    latest: bytes = b""
    _dialers: dict[int, bool] = dataclasses.field(default_factory=dict)

    def dialed_by(self, pid: int) -> bool:
        if pid not in self._dialers:
            try:
                sockets = psutil.Process(pid).connections("tcp")
            except psutil.Error:
                sockets = []
            self._dialers[pid] = any(
                each.laddr.port == self.origin and each.raddr and each.raddr.ip.endswith(FRONT_HOST)
                for each in sockets
            )
        return self._dialers[pid]


Rule = Callable[[Link], bool]


class Links:
    def __init__(self) -> None:
        self._listeners: dict[int, socket.socket] = {}
        self._changed = threading.Condition()
        self._rules: list[Rule] = []
        self._resets = 0

    def front(self, node: int, purpose: str, host: str, port: int) -> str:
        """The address at which others reach host:port through a relay."""
        if port not in self._listeners:
            self._listeners[port] = listener = socket.create_server((FRONT_HOST, port))
            _in_background(self._accept, listener, node, purpose, (host, port))
        return f"{FRONT_HOST}:{port}"

    def cut(self, rule: Rule) -> None:
        """Silently holds back all traffic on the links, old and new, that `rule` picks."""
        with self._changed:
            self._rules.append(rule)

    def heal(self, reset: bool) -> None:
        """Delivers what was held back, however late, or with `reset` closes its connections."""
        with self._changed:
            self._rules = []
            self._resets += reset
            self._changed.notify_all()

    def close(self) -> None:
        self.heal(reset=True)
        for listener in self._listeners.values():
            _shut(listener)
            listener.close()

    def _accept(
        self, listener: socket.socket, node: int, purpose: str, to: tuple[str, int]
    ) -> None:
        with contextlib.suppress(OSError):
            while True:
                near, (_, origin) = listener.accept()
                _in_background(self._relay, Link(node, purpose, origin), near, to)

    def _relay(self, link: Link, near: socket.socket, to: tuple[str, int]) -> None:
        with near, contextlib.suppress(OSError):
            if self._passes(link):
                with socket.create_connection(to) as far:
                    back = _in_background(self._pump, link, far, near, False)
                    self._pump(link, near, far, True)
                    back.join()

    def _pump(self, link: Link, source: socket.socket, sink: socket.socket, outbound: bool) -> None:
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                data = source.recv(65536)
                if outbound:
                    link.latest = data
                if not self._passes(link) or not data:
                    break
                sink.sendall(data)
        _shut(source)
        _shut(sink)

    def _passes(self, link: Link) -> bool:
        """Waits while the link is cut. False means that it was reset meanwhile."""
        with self._changed:
            resets = self._resets
            self._changed.wait_for(lambda: not any(rule(link) for rule in self._rules))
            return resets == self._resets


def _in_background(work: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, daemon=True)
    thread.start()
    return thread


def _shut(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
