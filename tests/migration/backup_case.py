"""What the tests of dumps and of access lists share: made-up dumps, logins and kazoo."""

import contextlib
import json
from unittest import mock

from kazoo.client import KazooClient
from kazoo.security import make_acl, make_digest_acl

from tests.cli.harness import PATIENCE, CommandTest
from tests.harness import zookeeper_relay

OWNER = [make_digest_acl("owner", "secret", all=True)]
OTHER = [make_digest_acl("other", "secret", all=True)]
READABLE = [*OWNER, make_acl("world", "anyone", read=True)]
GET_ACL, SET_ACL = 6, 7


def lines(dump):
    return [json.loads(line) for line in dump.splitlines()]


def joined(objects):
    return "".join(json.dumps(each) + "\n" for each in objects).encode()


def made_up(*records, **header):
    first = {"format": "metastore-dump", "version": 2, "epoch": 0, "root": "/", **header}
    return joined([first, *records, {"end": True, "records": len(records)}])


def root_of(url):
    return "/" + url.rsplit("/", 1)[1]


class BackupCase(CommandTest):
    def setUp(self):
        super().setUp()
        self.target = self.server.new_url()

    def dump(self, *words, **how):
        return self.call("dump", *words, **how).stdout

    def restore(self, dump, *words):
        return self.call("--store", self.target, "restore", *words, stdin=dump)

    def refusal(self, code, dump, *words):
        return self.error(code, "--store", self.target, "restore", *words, stdin=dump)


class ZooKeeperCase(BackupCase):
    kind = "zookeeper"

    def setUp(self):
        super().setUp()
        self.admin = self.kazoo(self.server)
        self.addresses = [self.server.address()]

    def kazoo(self, server):
        client = KazooClient(server.address(), PATIENCE, auth_data=[("digest", "super:secret")])
        client.start(PATIENCE)
        self.addCleanup(client.close)
        self.addCleanup(client.stop)
        return client

    def login(self, name):
        file = self.folder / name
        section = "[zk://{}]\nusername = {}\npassword = secret\n"
        file.write_text("".join(section.format(address, name) for address in self.addresses))
        return "--credentials", str(file)

    def create(self, path, value=b"", acl=None, url=None):
        root = root_of(url or self.url)
        self.admin.ensure_path(root)
        self.admin.create(root + path, value, acl=acl)

    def tree(self, url, path=""):
        """The value and the list of each node."""
        node = root_of(url) + path
        if not self.admin.exists(node):
            return {}
        found = {path or "/": (self.admin.get(node)[0], self.admin.get_acls(node)[0])}
        for name in self.admin.get_children(node):
            if name != ".metastore":
                found |= self.tree(url, f"{path}/{name}")
        return found

    def intercepted(self, url, operation, admit):
        """`url` by way of a relay, which passes such a request on only if `admit(path)`."""

        def pump(link, source, sink):
            with contextlib.suppress(OSError):
                while True:
                    frame = zookeeper_relay.receive_frame(source)
                    if source is link.client and int.from_bytes(frame[8:12]) == operation:
                        path = frame[16 : 16 + int.from_bytes(frame[12:16])].decode()
                        if not admit(path.removeprefix(root_of(url))):
                            continue
                    sink.sendall(frame)
            link.cut()

        self.enterContext(mock.patch.object(zookeeper_relay._Link, "pump", pump))
        self.addCleanup(self.server.stop_relay)
        self.addresses.append(self.server.relay().address)
        return f"zk://{self.addresses[-1]}{root_of(url)}"

    def assert_untouched(self):
        self.assertLessEqual(self.tree(self.target).keys(), {"/"})
