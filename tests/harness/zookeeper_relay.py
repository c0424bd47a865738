"""A TCP relay that knows which ZooKeeper session each connection carries, and can disturb one."""

import contextlib
import dataclasses
import itertools
import socket
import struct
import threading

from . import base

# The relay has the first node's port on another loopback address, so a name can move between them.
RELAY_HOST = "127.0.0.2"


def receive_frame(connection: socket.socket) -> bytes:
    """One message, with the length in front of it."""
    header = connection.recv(4, socket.MSG_WAITALL)
    if len(header) < 4:
        raise ConnectionError("the connection is closed")
    if int.from_bytes(header) > 1 << 24:
        raise ConnectionError("that is no frame")
    return header + connection.recv(int.from_bytes(header), socket.MSG_WAITALL)


@dataclasses.dataclass(eq=False)
class _Link:
    client: socket.socket
    server: socket.socket
    session: int = 0
    muted: bool = False

    def cut(self) -> None:
        for end in (self.client, self.server):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def pump(self, source: socket.socket, sink: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if not (self.muted and sink is self.client):
                    sink.sendall(data)
        self.cut()


class Relay:
    def __init__(self, ports: list[int]) -> None:
        self.address = f"{RELAY_HOST}:{ports[0]}"
        self.passwords: dict[int, bytes] = {}
        self._ports = itertools.cycle(ports)
        self._links: set[_Link] = set()
        self._barred: set[int] = set()
        self._deafened: set[int] = set()
        self._favourite: int | None = None
        self._listener = socket.create_server((RELAY_HOST, ports[0]))
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self, session: int) -> None:
        """Breaks the session's connection."""
        for link in list(self._links):
            if link.session == session:
                link.cut()

    def bar(self, session: int) -> None:
        """Breaks it, and refuses the session from now on."""
        self._barred.add(session)
        self.cut(session)

    def deafen(self, session: int) -> None:
        """From now on, the session's requests to resume reach the server, and get no reply."""
        self._deafened.add(session)

    def mute(self, session: int) -> None:
        """Drops the replies on its present connection."""
        for link in list(self._links):
            link.muted = link.muted or link.session == session

    def favour(self, session: int) -> None:
        """Breaks and refuses every connection but the session's; 0 admits all again."""
        self._favourite = session or None
        for link in list(self._links):
            if session and link.session != session:
                link.cut()

    def close(self) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        for link in list(self._links):
            link.cut()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                port = next(self._ports)
                threading.Thread(target=self._serve, args=(client, port), daemon=True).start()

    def _serve(self, client: socket.socket, port: int) -> None:
        with (
            contextlib.suppress(OSError),
            client,
            socket.create_connection((base.HOST, port)) as server,
        ):
            link = _Link(client, server)
            self._links.add(link)
            try:
                self._carry(link)
            finally:
                self._links.discard(link)

    def _carry(self, link: _Link) -> None:
        for end in (link.client, link.server):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        request = receive_frame(link.client)
        (link.session,) = struct.unpack_from(">Q", request, 20)
        if link.session in self._barred or self._favourite not in (None, link.session):
            return
        link.server.sendall(request)
        reply = receive_frame(link.server)
        if link.session in self._deafened:
            link.client.recv(1)  # until the client gives up
            return
        link.session, password = struct.unpack_from(">Q4x16s", reply, 12)
        self.passwords[link.session] = password
        link.client.sendall(reply)

        replies = threading.Thread(target=link.pump, args=(link.server, link.client), daemon=True)
        replies.start()
        link.pump(link.client, link.server)
        replies.join()
