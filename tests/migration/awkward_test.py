"""Each store is filled with awkward data by its own client, moved, and read by the other's.

The plan must name exactly the records that cannot move. With those excluded, the rest must arrive
equal. $METASTORE_SEED chooses other data.
"""

import base64
import importlib.util
import json
import os
import random
import unittest

from kazoo.client import KazooClient
from kazoo.security import make_acl, make_digest_acl

from tests import harness as servers
from tests.cli.harness import PATIENCE, CommandTest, wait_for

SEED = int(os.environ.get("METASTORE_SEED", "1"))
LARGEST_VALUE = 1_000_000
PIECES = [
    " ",
    "é",
    "名前",
    "%2F",
    "a.b",
    "...",
    "-",
    "*",
    "?x=1",
    "\\",
    '"',
    "'",
    "#",
    "0000000007",
]
PIECES += ["zookeeper", ".metastores", "__oxia", "~", "\u00a0", "\uff21", "x" * 300]


class Data:
    """What a store was given: `movable` by path, and the names that must be refused."""

    def __init__(self, name):
        self.random = random.Random(f"{SEED} {name}")
        self.movable = {}
        self.refused = set()
        paths = [""]
        for _ in range(40):
            name = "".join(self.random.choices(PIECES, k=self.random.randint(1, 3)))
            paths.append(f"{self.random.choice([p for p in paths if len(p) < 1500])}/{name}")
            self.movable[paths[-1]] = self.value()
        self.movable["/largest"] = self.random.randbytes(LARGEST_VALUE)

    def value(self):
        text = [b"", b"\0", b"\xef\xbb\xbfa\r\n", b"\xff\xfe", b'{"a":']
        return self.random.choice([*text, self.random.randbytes(self.random.randint(1, 5000))])

    def refuse(self, name):
        self.refused.add(name)
        return name


class ZooKeeper:
    keeps_nulls = True

    def __init__(self, test, server):
        self.url = server.new_url()
        self.root = "/" + self.url.rsplit("/", 1)[1]
        self.client = KazooClient(server.address(), PATIENCE, auth_data=[("digest", "owner:pw")])
        self.client.start(PATIENCE)
        test.addCleanup(self.client.close)
        test.addCleanup(self.client.stop)

    def create(self, path, value, **how):
        self.client.create(self.root + path, value, **how)

    def fill(self, data):
        data.movable["/"] = b"the chroot's own"
        self.create("", data.movable["/"])
        data.movable["/null"] = None
        for path in sorted(data.movable.keys() - {"/"}):
            self.create(path, data.movable[path])
        private = [make_digest_acl("owner", "pw", all=True)]
        self.create(data.refuse("/private"), b"secret", acl=private)
        self.create("/private/open", b"below a parent that cannot be listed")
        readable = [*private, make_acl("world", "anyone", read=True)]
        self.create(data.refuse("/read-only"), b"x", acl=readable)
        self.create(data.refuse("/at-the-limit"), bytes(1_048_000))
        self.create(data.refuse("/" + "long" * 1100), b"x")
        self.create(data.refuse("/outsider"), b"x", ephemeral=True)

    def read(self, path=""):
        found = {path or "/": self.client.get(self.root + path)[0]}
        for name in self.client.get_children(self.root + path):
            if path or name != ".metastore":
                found |= self.read(f"{path}/{name}")
        return found


class Etcd:
    keeps_nulls = False

    def __init__(self, test, server):
        self.server, self.url = server, server.new_url()
        self.root = "/" + self.url.rsplit("/", 1)[1]

    def put(self, path, value):
        key = self.root + path
        self.server.etcdctl("put", "--", key, *([] if value else [""]), stdin=value)

    def fill(self, data):
        data.movable["/no/parents/above"] = b"x"
        for path, value in data.movable.items():
            self.put(path, value)
        data.movable["/"] = b"the prefix's own"
        self.put("", data.movable["/"])
        for name in ("/dir/", "/a//b", "/a/../b", "/emoji\U0001f600", "/" + "long" * 1100):
            self.put(data.refuse(name), b"x")
        self.put("/tab\tbytes\udcff", b"x")
        data.refuse("/tab\\x09bytes\\xff")
        self.put(data.refuse("/at-the-limit"), bytes(1_570_000))

    def read(self):
        reply = json.loads(self.server.etcdctl("get", "--prefix", "-w", "json", self.root))
        found = {}
        for pair in reply["kvs"]:
            path = base64.b64decode(pair["key"]).decode().removeprefix(self.root) or "/"
            if path.startswith("/") and not path.startswith("/.metastore/"):
                found[path] = base64.b64decode(pair.get("value", ""))
        return found


class Oxia:
    keeps_nulls = False

    def __init__(self, test, server):
        if not importlib.util.find_spec("oxia"):
            raise unittest.SkipTest("Oxia's Python client is not installed; .ci/run installs it")
        self.url = server.new_url()
        client = importlib.import_module("oxia").Client
        self.client = test.enterContext(client(server.address(), self.url.rsplit("/", 1)[1]))

    def fill(self, data):
        data.movable["/no/parents/above"] = b"x"
        for path, value in data.movable.items():
            self.client.put(path, value, partition_key=data.random.choice("abcdefgh"))
        for name in ("no-slash", "/dir/", "/a//b", "/emoji\U0001f600"):
            self.client.put(data.refuse(name), b"x")
        self.client.put(data.refuse("/large"), bytes(2_000_000))
        self.client.put(data.refuse("/indexed"), b"x", secondary_indexes={"team": "red"})
        for key in "abcdefgh":
            self.client.put(data.refuse("/twice"), key, partition_key=key)

    def read(self):
        found = {}
        # The client takes replies of 4 MB at most, so the values are read one by one.
        for key in self.client.list("", ""):
            if key.startswith("/") and not (key + "/").startswith("/.metastore/"):
                (_, value, _), *_ = self.client.range_scan(key, key + "\x01")
                found[key] = value or b""
        return found


class AwkwardCase(CommandTest):
    kind = None
    oxia_kind = "serve"

    @classmethod
    def setUpClass(cls):
        cls.servers = {
            Oxia: cls.enterClassContext(servers.start(cls.oxia_kind, shards="4")),
            ZooKeeper: cls.enterClassContext(servers.start("zookeeper")),
            Etcd: cls.enterClassContext(servers.start("etcd")),
        }

    def store(self, kind):
        return kind(self, self.servers[kind])

    def move(self, source_kind, target_kind):
        source, target = self.store(source_kind), self.store(target_kind)
        self.url, data = source.url, Data(self.id().rsplit(".", 1)[1])
        source.fill(data)

        plan = self.json("migrate", "plan", "--to", target.url, code=4)
        self.assertEqual({line.rsplit(": ", 1)[0] for line in plan["obstacles"]}, data.refused)
        refusal = self.error(4, "migrate", "start", "--to", target.url)
        for name in data.refused:
            self.assertIn(name[:40], refusal)

        excluded = [f"--exclude={name}" for name in data.refused]
        report = self.json("migrate", "start", "--to", target.url, *excluded)
        self.assertEqual(set(report["excluded"]), data.refused)
        self.call("migrate", "verify", "--to", target.url)
        self.call("migrate", "retire")

        arrived = target.read()
        for path, value in data.movable.items():
            expected = value if target.keeps_nulls else value or b""
            self.assertEqual(arrived.pop(path, "absent"), expected, path)
        for path, value in arrived.items():
            self.assertFalse(value, path)
            self.assertTrue(any(each.startswith(path.rstrip("/") + "/") for each in data.movable))


class OxiaAwkwardTest(AwkwardCase):
    """`metastore serve` stands for Oxia. The subclass uses Oxia's own server."""

    def test_zookeeper_to_oxia(self):
        self.move(ZooKeeper, Oxia)

    def test_etcd_to_oxia(self):
        self.move(Etcd, Oxia)

    def test_oxia_to_zookeeper(self):
        self.move(Oxia, ZooKeeper)

    def test_oxia_to_etcd(self):
        self.move(Oxia, Etcd)

    def test_placed_keys_move_to_other_shards_only_on_request(self):
        source, target = self.store(Oxia), self.enterContext(servers.start("serve")).new_url()
        for key in "abcdefgh":
            source.client.put(f"/{key}", key, partition_key="group")
        move = ["--store", source.url, "migrate", "start", "--to", target]
        self.assertIn("partition key", self.error(4, *move))
        self.call(*move, "--drop-placement")
        self.assertEqual(self.text("--store", target, "ls", "/").split(), list("abcdefgh"))


class RealOxiaAwkwardTest(OxiaAwkwardTest):
    oxia_kind = "oxia"


class OtherAwkwardTest(AwkwardCase):
    def test_zookeeper_to_zookeeper(self):
        self.move(ZooKeeper, ZooKeeper)

    def test_zookeeper_to_etcd(self):
        self.move(ZooKeeper, Etcd)

    def test_etcd_to_zookeeper(self):
        self.move(Etcd, ZooKeeper)

    def test_etcd_to_etcd(self):
        self.move(Etcd, Etcd)

    def refusal_after(self, source, write):
        """Calls `write` once the copy is made, while a Pulsar participant prolongs the pause."""
        broker = "/pulsar/migration-coordinator/participants/id-0"
        self.url, target = source.url, self.servers[Oxia].new_url()
        self.call("put", "/pulsar/migration-coordinator", "")
        holder = self.start("--json", "shell")
        holder.send(f"put {broker} '' --ephemeral")
        holder.reply()
        move = self.start("migrate", "start", "--to", target, "--max-pause", "60s")
        wait_for(lambda: self.json("migrate", "status")["phase"] == "PREPARATION")
        write()
        holder.send("exit")
        self.assertEqual(move.wait(), 4)
        return move.process.stderr.read().decode()

    def test_a_znode_that_sends_no_event_ends_the_move(self):
        source = self.store(ZooKeeper)
        acl = [make_digest_acl("owner", "pw", all=True)]
        refusal = self.refusal_after(source, lambda: source.create("/late", b"x", acl=acl))
        self.assertIn('"/late"', refusal)

    def test_a_late_access_list_ends_the_move(self):
        source = self.store(ZooKeeper)
        acl = [make_acl("world", "anyone", read=True)]
        refusal = self.refusal_after(source, lambda: source.create("/late", b"x", acl=acl))
        self.assertIn('"/late": its access list', refusal)

    def test_a_late_key_that_is_no_path_ends_the_move(self):
        source = self.store(Etcd)
        self.assertIn('"/late/"', self.refusal_after(source, lambda: source.put("/late/", b"x")))

    def test_the_plan_names_a_quota_and_a_limit_on_requests(self):
        self.url = self.store(Etcd).url
        for path in ("/a", "/b", "/c"):
            self.call("put", path, "-", stdin=bytes(900_000))
        for setting, cause in [("quota_backend_bytes", "quota"), ("max_request_bytes", "900,000")]:
            limit = "2000000" if cause == "quota" else "500000"
            with servers.start("etcd", **{setting: limit}) as small:
                plan = self.json("migrate", "plan", "--to", small.new_url(), code=4)
            self.assertIn(cause, plan["blockers"][0])
