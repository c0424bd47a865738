"""Our mutex, Curator's InterProcessMutex and kazoo's Lock contend on one ZooKeeper path."""

import itertools
import subprocess
import tempfile
import time
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kazoo.client import KazooClient
from kazoo.recipe.lock import Lock

from tests import harness as servers
from tests.cli.harness import PATIENCE, wait_for
from tests.harness.zookeeper import CURATOR_CLASS_PATH

NAMES = ["metastore", "curator", "kazoo"]


class SharedLock(Lock):
    """As docs/locks.md has it."""

    _NODE_NAME = "-lock-"
    _EXCLUDE_NAMES = ["-lock-"]  # noqa: RUF012


class InteropTest(unittest.TestCase):
    def setUp(self):
        server = self.enterContext(servers.start("zookeeper"))
        self.url = server.new_url()
        address, chroot = self.url.removeprefix("zk://").split("/", 1)
        self.path = f"/{chroot}/job"
        self.journal = Path(self.enterContext(tempfile.TemporaryDirectory())) / "journal"
        self.journal.touch()

        self.kazoo = KazooClient(address, timeout=30)
        self.kazoo.start(PATIENCE)
        self.addCleanup(self.kazoo.close)
        self.addCleanup(self.kazoo.stop)
        self.kazoo.ensure_path(self.path)

        source = Path(__file__).with_name("CuratorContender.java")
        java = ["java", "-XX:TieredStopAtLevel=1", "-cp", CURATOR_CLASS_PATH, source]
        self.curator = self.enterContext(
            subprocess.Popen([*java, address, self.path, self.journal], stdin=subprocess.PIPE)
        )
        self.pool = self.enterContext(ThreadPoolExecutor(8))
        self.addCleanup(self.curator.kill)
        self.turns = []

    def note(self, line):
        with self.journal.open("a") as journal:
            journal.write(line + "\n")

    def metastore_turn(self):
        work = 'echo enter metastore >> "$0"; sleep 0.02; echo leave metastore >> "$0"'
        lock = [servers.command(), "--store", self.url, "lock", "/job", "--wait", f"{PATIENCE}s"]
        subprocess.run([*lock, "--", "sh", "-c", work, self.journal], check=True)

    def kazoo_turn(self):
        lock = SharedLock(self.kazoo, self.path)
        self.assertTrue(lock.acquire(timeout=PATIENCE))
        self.note("enter kazoo")
        time.sleep(0.02)
        self.note("leave kazoo")
        lock.release()

    def take_turn(self, name):
        if name == "curator":
            self.curator.stdin.write(b"\n")
            self.curator.stdin.flush()
        else:
            self.turns.append(self.pool.submit(getattr(self, f"{name}_turn")))

    def await_queue(self, length):
        wait_for(lambda: len(self.kazoo.get_children(self.path)) == length)

    def test_they_take_turns_in_every_order_and_never_overlap(self):
        expected = []
        for order in itertools.permutations(NAMES):
            with SharedLock(self.kazoo, self.path):
                for place, name in enumerate(order, 2):
                    self.take_turn(name)
                    self.await_queue(place)
                self.note("open")
            self.await_queue(0)
            expected += ["open"] + [f"{act} {name}" for name in order for act in ("enter", "leave")]
        self.assertEqual(self.journal.read_text().splitlines(), expected)

        self.journal.write_text("")
        for name in NAMES * 15:
            self.take_turn(name)
        for turn in self.turns:
            turn.result()
        self.curator.stdin.close()
        self.assertEqual(self.curator.wait(PATIENCE), 0)
        lines = self.journal.read_text().splitlines()
        self.assertCountEqual(lines[::2], [f"enter {name}" for name in NAMES * 15])
        self.assertEqual(lines[1::2], [line.replace("enter", "leave") for line in lines[::2]])
