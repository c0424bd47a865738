"""What short-lived processes leave of their locks, as the servers' own clients see it."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

from kazoo.client import KazooClient

from tests.cli.harness import PATIENCE, CommandTest


class LitterCase(CommandTest):
    def contend(self):
        paths = [f"/locks/user-{user}/job" for user in range(2) for _ in range(4)]
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(lambda path: self.call("lock", path, "--", "true"), paths))


class ZooKeeperLitterTest(LitterCase):
    kind = "zookeeper"

    def setUp(self):
        super().setUp()
        self.kazoo = KazooClient(self.url.removeprefix("zk://"), timeout=30)
        self.kazoo.start(PATIENCE)
        self.addCleanup(self.kazoo.close)
        self.addCleanup(self.kazoo.stop)

    def test_contenders_leave_no_znode(self):
        self.contend()
        self.assertEqual(self.kazoo.get_children("/"), [".metastore"])

    # A kazoo lock makes its path only once.
    def test_a_path_that_kazoo_has_locked_stays(self):
        holder = self.start("lock", "/job", "--", "sh", "-c", "echo held; read x")
        self.assertEqual(holder.line(), "held")
        lock = self.kazoo.Lock("/job", extra_lock_patterns=["-lock-"])
        self.assertFalse(lock.acquire(blocking=False))
        holder.send("")
        self.assertEqual(holder.wait(), 0)
        self.assertTrue(lock.acquire(blocking=False))


class EtcdLitterTest(LitterCase):
    kind = "etcd"

    def test_contenders_leave_no_key(self):
        self.contend()
        line = ["etcdctl", f"--endpoints={self.server.address()}", "get", "/", "--prefix"]
        keys = subprocess.check_output([*line, "--keys-only"], text=True, timeout=PATIENCE)
        self.assertIn("/.metastore/", keys)
        self.assertNotIn("user-", keys)
