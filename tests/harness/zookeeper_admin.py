"""ZooKeeper with what an operator does to it: quotas, access lists, new settings, other data."""

import contextlib
import shutil
import struct
import zlib
from collections.abc import Iterator

from kazoo.client import KazooClient
from kazoo.security import ACL, Id, make_digest_acl_credential

from . import zookeeper


def _counted(data: bytes) -> bytes:
    return struct.pack(">i", len(data)) + data


class Server(zookeeper.Server):
    @contextlib.contextmanager
    def _super_user(self) -> Iterator[KazooClient]:
        client = KazooClient(self.address(), timeout=60, auth_data=[("digest", "super:secret")])
        client.start(timeout=60)
        try:
            yield client
        finally:
            client.stop()
            client.close()

    def set_acl(self, path: str, *grants: str) -> None:
        """Makes the znode if needed. A grant is "anyone:r", or "USER:rw" with the password "pw"."""
        acl = []
        for user, letters in (grant.split(":") for grant in grants):
            digest = Id("digest", make_digest_acl_credential(user, "pw"))
            rights = sum(1 << "rwcda".index(letter) for letter in letters)
            acl.append(ACL(rights, Id("world", "anyone") if user == "anyone" else digest))
        with self._super_user() as client:
            client.ensure_path(path)
            client.set_acls(path, acl)

    def set_quota(self, path: str, limits: str) -> None:
        """As the command setquota does it."""
        with self._super_user() as client:
            client.ensure_path(path)
            folder = f"/zookeeper/quota{path}"
            client.create(f"{folder}/zookeeper_limits", limits.encode(), makepath=True)
            client.create(f"{folder}/zookeeper_stats", b"count=0,bytes=0")

    def create(self, path: str) -> None:
        """A znode with null data."""
        with self._super_user() as client:
            client.create(path, None, makepath=True)

    def list_members(self, *addresses: str) -> None:
        """Makes a standalone server list an ensemble, as it does on a copy of a member's files."""
        lines = [f"server.{i + 1}=127.0.0.1:1:2;{each}\n" for i, each in enumerate(addresses)]
        with self._super_user() as client:
            client.set("/zookeeper/config", "".join(lines).encode())

    def is_null(self, path: str) -> bool:
        with self._super_user() as client:
            return client.get(path)[0] is None

    def figure(self, name: str) -> str:
        """One of those that mntr gives."""
        return dict(line.split("\t") for line in self._ask(0, "mntr").splitlines())[f"zk_{name}"]

    def is_read_only(self) -> bool:
        return "Mode: read-only" in self._ask(0, "srvr")

    # The rest is for a standalone server.

    def restart_with(self, name: str, value: object) -> None:
        self.kill()
        self.settings[name] = str(value)
        (self.node_folder() / "zoo.cfg").unlink()
        self.restart()

    def back_up(self) -> None:
        shutil.copytree(self.node_folder() / "version-2", self.folder / "backup")

    def restore(self) -> None:
        self._erase()
        shutil.copytree(self.folder / "backup", self.node_folder() / "version-2")
        self.restart()

    def wipe(self) -> None:
        self._erase()
        self.restart()

    def age(self, path: str, version: int, children_created: int, zxid: int = 1) -> None:
        """Starts again with one znode, just below the root, whose counters stand as given."""
        snapshot = b"ZKSN" + struct.pack(">iqii", 2, -1, 0, 0)  # no sessions or access lists
        for each in ("", "/zookeeper", "/zookeeper/quota", "/zookeeper/config", path):
            counters = (version, children_created) if each == path else (0, 0)
            stat = struct.pack(">4qIIiqq", 1, 1, 1, 1, *counters, 0, 0, 1)
            snapshot += _counted(each.encode()) + _counted(b"") + struct.pack(">q", -1) + stat
        snapshot += _counted(b"/")
        snapshot += struct.pack(">q", zlib.adler32(snapshot)) + _counted(b"/")
        self._erase()
        (self.node_folder() / "version-2").mkdir()
        (self.node_folder() / f"version-2/snapshot.{zxid:x}").write_bytes(snapshot)
        self.restart()

    def _erase(self) -> None:
        self.kill()
        shutil.rmtree(self.node_folder() / "version-2")
