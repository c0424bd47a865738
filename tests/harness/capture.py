"""A TCP relay that keeps every byte that it carries, as someone on the network would see it."""

import contextlib
import socket
import threading

from . import base


class Capture:
    def __init__(self, host: str, port: int) -> None:
        """Listens on `host`, a loopback address, and leads to `port`."""
        # One for each direction of each connection.
        self.streams: list[bytearray] = []
        self._port = port
        self._sockets: list[socket.socket] = []
        self._listener = socket.create_server((host, 0))
        self.address = f"{host}:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self) -> None:
        """Breaks the present connections."""
        for end in list(self._sockets):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self.cut()
        for each in [self._listener, *self._sockets]:
            each.close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                server = socket.socket()
                self._sockets += [client, server]
                server.connect_ex((base.HOST, self._port))
                for source, sink in (client, server), (server, client):
                    source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    self.streams.append(kept := bytearray())
                    threading.Thread(target=_pump, args=(source, sink, kept), daemon=True).start()


def _pump(source: socket.socket, sink: socket.socket, kept: bytearray) -> None:
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            kept += data
            sink.sendall(data)
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_WR)


def is_tls(stream: bytes) -> bool:
    """Whether `stream` is TLS records from its first byte to its last. The last may be cut off."""
    at = 0
    while at + 5 <= len(stream):
        if stream[at] not in range(20, 24) or stream[at + 1] != 3:
            return False
        at += 5 + int.from_bytes(stream[at + 3 : at + 5])
    return at > 0 or b"\x16\x03\x01\x02".startswith(stream)
