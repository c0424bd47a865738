"""ZooKeeper: standalone with one node, and otherwise an ensemble that can be reconfigured.

Node N has the id N + 1. Each setting becomes a line of zoo.cfg. The user "super", with the password
"secret", may do anything. It is Debian's, unless $ZOOKEEPER_CLASSPATH names another's jars.
"""

import base64
import contextlib
import hashlib
import itertools
import os
import re
import socket
import struct

from . import base
from .zookeeper_relay import Relay, receive_frame

# Debian's jar names all that it needs but netty-codec, without which it cannot serve TLS.
_SERVER = "zookeeper slf4j-simple netty-codec"
CLASS_PATH = ":".join(f"/usr/share/java/{jar}.jar" for jar in _SERVER.split())
_CURATOR = "curator-client curator-framework curator-recipes guava slf4j-nop zookeeper"
CURATOR_CLASS_PATH = ":".join(f"/usr/share/java/{jar}.jar" for jar in _CURATOR.split())
SUPER_DIGEST = "super:" + base64.b64encode(hashlib.sha1(b"super:secret").digest()).decode()
TRIES = 100
_PROBES = itertools.count()


class Server(base.Server):
    _relay: Relay | None = None

    def command_line(self, node: int) -> list[str]:
        folder = self.node_folder(node)
        # A server rewrites its configuration when the ensemble changes, so a restart keeps it.
        if not (folder / "zoo.cfg").exists():
            (folder / "myid").write_text(f"{node + 1}\n")
            lines = [f"{name}={value}\n" for name, value in self._configuration(node).items()]
            (folder / "zoo.cfg").write_text("".join(lines))
        return [
            "java",
            *self.settings.get("java", "-XX:TieredStopAtLevel=1").split(),
            "-XX:+UseSerialGC",
            "-XX:-UsePerfData",
            "-XX:+DisableAttachMechanism",
            "-Dzookeeper.jmx.log4j.disable=true",
            "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
            f"-Dzookeeper.DigestAuthenticationProvider.superDigest={SUPER_DIGEST}",
            "-cp",
            os.environ.get("ZOOKEEPER_CLASSPATH") or CLASS_PATH,
            "org.apache.zookeeper.server.quorum.QuorumPeerMain",
            str(folder / "zoo.cfg"),
        ]

    def _configuration(self, node: int) -> dict[str, object]:
        lines: dict[str, object] = {
            "dataDir": self.node_folder(node),
            "admin.enableServer": "false",
            "4lw.commands.whitelist": "srvr,cons,mntr",
            "tickTime": 100,
            "maxSessionTimeout": 600_000,
            "maxClientCnxns": 0,
            "preAllocSize": 4096,
        }
        if self.nodes == 1:
            lines |= {"clientPortAddress": base.HOST, "clientPort": self.port(node)}
        else:
            # On a busy machine, shorter limits make followers drop out. A longer initLimit makes
            # an election that goes wrong outlast the clients' sessions.
            lines |= {"tickTime": 500, "initLimit": 16, "syncLimit": 30}
            lines |= {"reconfigEnabled": "true", "standaloneEnabled": "false"}
            lines |= dict(self.member(each).split("=") for each in range(self.nodes))
            if self.links:
                # Each node has a list of its own, which it must not share with the others.
                lines["reconfigEnabled"] = "false"
                for peer in set(range(self.nodes)) - {node}:
                    self.front(peer, "election")
                    ports = f"{self.front(peer, 'quorum')}:{self.port(peer, 'election')}"
                    lines[f"server.{peer + 1}"] = f"{ports};{self.front(peer)}"
        return lines | {name: value for name, value in self.settings.items() if name != "java"}

    def member(self, node: int) -> str:
        """The node's line in the configuration of the ensemble."""
        ports = f"{self.address(node, 'quorum')}:{self.port(node, 'election')}"
        return f"server.{node + 1}={ports};{self.address(node)}"

    def add_node(self) -> int:
        """Starts one more node, which follows the ensemble but is not yet a member."""
        self.nodes += 1
        node = self.nodes - 1
        self._spawn(node)
        self.wait_until(lambda: base._holds(self.serves, node), "the new node")
        return node

    def url(self, name: str) -> str:
        return f"zk://{self.addresses()}/{name}{'?follow_ensemble=false' if self.links else ''}"

    def serves(self, node: int) -> bool:
        return "Mode: " in self._ask(node, "srvr")

    def leads(self, node: int) -> bool:
        status = self._ask(node, "srvr")
        return "Mode: leader" in status or "Mode: standalone" in status

    def diverged(self, node: int) -> bool:
        with contextlib.suppress(OSError):
            return bool(re.search(r"digest_mismatches_count\s+[1-9]", self._ask(node, "mntr")))
        return False

    def node_of(self, session: int) -> int:
        """The node that the session is connected to, or -1."""
        for node in self._awake():
            with contextlib.suppress(OSError):
                if f"sid={session:#x}," in self._ask(node, "cons"):
                    return node
        return -1

    def stop(self) -> None:
        self.stop_relay()
        super().stop()

    # Faults of single sessions. They work on clients that connect through the relay.

    def relay(self) -> Relay:
        if self._relay is None:
            self._relay = Relay([self.port(node) for node in range(self.nodes)])
        return self._relay

    def stop_relay(self) -> None:
        if self._relay is not None:
            self._relay.close()
        self._relay = None

    def relayed_url(self) -> str:
        """The URL of an empty store, by way of a relay that takes the nodes in turn."""
        return f"zk://{self.relay().address}/store{next(self._stores)}"

    def disturb(self, fault: str, session: int) -> None:
        """Calls one of the relay's faults."""
        getattr(self.relay(), fault)(session)

    def strand(self, session: int) -> None:
        """Keeps the session's client from it for good, and the session alive for ten minutes."""
        self.relay().bar(session)
        for _ in range(TRIES):
            with contextlib.suppress(OSError), self._connect() as connection:
                if self._resume(connection, session):
                    return
        raise RuntimeError(f"session {session:#x} cannot be resumed")

    def expire(self, session: int) -> None:
        """Ends the session behind its client's back, which may race to take it back."""
        close_request = struct.pack(">iii", 8, 1, -11)
        for _ in range(TRIES):
            with contextlib.suppress(OSError), self._connect() as connection:
                if not self._resume(connection, session):
                    return
                connection.sendall(close_request)
                receive_frame(connection)
        raise RuntimeError(f"session {session:#x} will not expire")

    def _connect(self) -> socket.socket:
        # A server may never answer a connection whose session was taken back meanwhile.
        return socket.create_connection((base.HOST, self.port()), timeout=2)

    def _resume(self, connection: socket.socket, session: int) -> bool:
        password = self.relay().passwords[session]
        connection.sendall(struct.pack(">iiqiQi16s?", 45, 0, 0, 600_000, session, 16, password, 0))
        return bool(struct.unpack_from(">i", receive_frame(connection), 8)[0] > 0)

    def _ask(self, node: int, word: str) -> str:
        # From other loopback addresses, so that no probe competes with a client for maxClientCnxns.
        source = (f"127.0.1.{next(_PROBES) % 250 + 1}", 0)
        with socket.create_connection(
            (base.HOST, self.port(node)), timeout=2, source_address=source
        ) as connection:
            connection.sendall(word.encode())
            return connection.makefile().read()
