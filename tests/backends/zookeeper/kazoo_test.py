"""kazoo and the command each read what the other wrote."""

import json
import subprocess
import threading
import unittest

from kazoo.client import KazooClient
from kazoo.exceptions import NoAuthError
from kazoo.security import make_digest_acl

from tests import harness as servers

PATIENCE = 60


class KazooTest(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.server = cls.enterClassContext(servers.start("zookeeper"))

    def setUp(self):
        self.url = self.server.new_url()
        self.ours("put", "/first", "")  # makes the chroot
        self.kazoo = self.connect()

    def connect(self, **options):
        client = KazooClient(self.url.removeprefix("zk://"), timeout=PATIENCE, **options)
        client.start(timeout=PATIENCE)
        self.addCleanup(client.close)
        self.addCleanup(client.stop)
        return client

    def ours(self, *words, given=None, code=0):
        line = [servers.command(), "--store", self.url, *words]
        done = subprocess.run(line, input=given, capture_output=True, timeout=PATIENCE, check=False)
        self.assertEqual(done.returncode, code, done.stderr)
        return done.stdout

    def running(self, *words):
        line = [servers.command(), "--store", self.url, "--json", *words]
        process = self.enterContext(subprocess.Popen(line, stdout=subprocess.PIPE))
        self.addCleanup(process.kill)
        # A process that falls silent fails the test, and does not hang it.
        watchdog = threading.Timer(PATIENCE, process.kill)
        watchdog.start()
        self.addCleanup(watchdog.cancel)
        return process, (json.loads(line) for line in process.stdout)

    def test_kazoo_reads_our_records(self):
        value = bytes(range(256))
        self.ours("put", "/größe/a b", "-", given=value)
        self.ours("put", "/größe/empty", "")
        self.assertEqual(self.kazoo.get("/größe/a b")[0], value)
        self.assertEqual(self.kazoo.get("/größe/empty")[0], b"")
        self.assertCountEqual(self.kazoo.get_children("/größe"), ["a b", "empty"])

    def test_we_read_kazoos_records(self):
        value = bytes(range(256))
        self.kazoo.create("/größe/a b", value, makepath=True)
        self.kazoo.create("/größe/null", None, ephemeral=True)
        self.assertEqual(self.ours("get", "/größe/a b"), value)
        self.assertEqual(self.ours("get", "/größe/null"), b"")
        self.assertEqual(self.ours("ls", "/größe").decode().splitlines(), ["a b", "null"])
        stat = json.loads(self.ours("--json", "stat", "/größe/null"))
        self.assertEqual((stat["ephemeral"], stat["created_by_self"]), (True, False))

    def test_each_sees_the_others_version(self):
        version = json.loads(self.ours("--json", "put", "/a", "ours"))["version"]
        self.kazoo.set("/a", b"theirs", version=0)
        self.ours("put", "/a", "stale", "--if-version", version, code=4)
        version = json.loads(self.ours("--json", "stat", "/a"))["version"]
        self.ours("put", "/a", "current", "--if-version", version)
        value, stat = self.kazoo.get("/a")
        self.assertEqual((value, stat.version), (b"current", 2))

    def test_both_draw_from_one_sequence(self):
        self.ours("put", "--sequential", "/q/n", "")
        self.kazoo.create("/q/n", sequence=True)
        self.ours("put", "--sequential", "/q/n", "")
        self.assertCountEqual(self.kazoo.get_children("/q"), [f"n{i:010}" for i in range(3)])

    def test_we_hear_kazoos_changes(self):
        _, events = self.running("watch", "/w")
        self.assertEqual(next(events)["event"], "ready")
        heard = (each["event"] for each in events if each["path"] == "/w/a/b")
        self.kazoo.create("/w/a/b", makepath=True)
        self.assertEqual(next(heard), "created")
        self.kazoo.set("/w/a/b", b"v")
        self.assertEqual(next(heard), "modified")
        self.kazoo.delete("/w/a/b")
        self.assertEqual(next(heard), "deleted")

    def test_kazoo_sees_our_lock_come_and_go(self):
        holder, events = self.running("hold", "/lock", "me")
        self.assertEqual(next(events)["event"], "held")
        changed = threading.Event()
        value, stat = self.kazoo.get("/lock", watch=lambda _: changed.set())
        self.assertEqual(value, b"me")
        self.assertNotEqual(stat.ephemeralOwner, 0)
        holder.terminate()
        self.assertTrue(changed.wait(PATIENCE))
        self.assertIsNone(self.kazoo.exists("/lock"))

    def test_a_password_means_the_same_to_both(self):
        file = self.server.folder / "credentials"
        file.write_text(f"[zk://{self.server.address()}]\nusername = app\npassword = secret\n")
        self.ours("--credentials", str(file), "put", "/ours", "v")
        with self.assertRaises(NoAuthError):
            self.kazoo.get("/ours")

        trusted = self.connect(auth_data=[("digest", "app:secret")])
        self.assertEqual(trusted.get("/ours")[0], b"v")
        trusted.create("/theirs", b"w", acl=[make_digest_acl("app", "secret", all=True)])
        self.assertEqual(self.ours("--credentials", str(file), "get", "/theirs"), b"w")
