"""Clients of release 0.1.0 and of today share locks, and are moved together by either one."""

import itertools
import json
import os
import subprocess
import tempfile
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests import harness as servers
from tests.cli.harness import PATIENCE, Running, wait_for
from tests.harness.base import ROOT

BUSY = "held by"
MANY = 40
TURN = 'echo enter $METASTORE_FENCE >> "$0"; sleep 0.02; echo leave $METASTORE_FENCE >> "$0"'


def released_command():
    path = ROOT / os.environ.get("METASTORE_RELEASED", "build/released/build/cli/metastore")
    if not path.exists():
        raise servers.MissingProgram(
            "release 0.1.0 is not built; .ci/run builds it from its commit"
        )
    return str(path)


class MixedFleetTest(unittest.TestCase):
    """`metastore serve` stands for Oxia. The subclass uses Oxia's own server."""

    oxia_kind = "serve"

    @classmethod
    def setUpClass(cls):
        cls.old, cls.new = released_command(), servers.command()
        cls.oxia = cls.enterClassContext(servers.start(cls.oxia_kind))
        cls.zookeeper = cls.enterClassContext(servers.start("zookeeper"))
        cls.etcd = cls.enterClassContext(servers.start("etcd"))

    def call(self, client, *words):
        line = [client, "--store", self.url, *words]
        return subprocess.run(line, capture_output=True, text=True, timeout=2 * PATIENCE)

    def must(self, client, *words):
        done = self.call(client, *words)
        self.assertEqual(done.returncode, 0, f"{client} {words}: {done.stderr}")
        return done.stdout

    def start(self, client, *words):
        pipe = subprocess.PIPE
        line = [client, "--store", self.url, "--json", *words]
        process = subprocess.Popen(line, stdin=pipe, stdout=pipe, stderr=pipe, bufsize=0)
        self.enterContext(process)
        self.addCleanup(process.kill)
        return Running(process)

    def queue(self, client, path, place):
        """A contender that prints its token when it is granted, and holds until it reads a line."""
        contender = self.start(
            client, "lock", path, "--", "sh", "-c", "echo $METASTORE_FENCE; read x"
        )
        wait_for(lambda: self.call(self.new, "ls", path).stdout.count("-lock-") == place)
        return contender

    def take_turns(self):
        """Short-lived clients contend, so today's ones try to remove the path as they leave."""
        journal = Path(self.enterContext(tempfile.TemporaryDirectory())) / "journal"
        clients = [self.new, self.new, self.old] * 4
        with ThreadPoolExecutor(3) as pool:
            words = "lock", "/turns", "--", "sh", "-c", TURN, journal
            list(pool.map(lambda client: self.must(client, *words), clients))
        lines = journal.read_text().splitlines()
        tokens = [int(line.removeprefix("enter ")) for line in lines[::2]]
        self.assertEqual(lines[1::2], [f"leave {token}" for token in tokens])
        self.assertEqual(tokens, sorted(set(tokens)))
        self.assertEqual(len(tokens), len(clients))
        return tokens

    def hold_many(self, client, parent):
        """With so many from each release, today's coordinator asks for early copies."""
        shell = self.start(client, "shell")
        for number in range(MANY):
            shell.send(f"put {parent}/r{number} x --ephemeral")
            shell.reply()

    def share_and_move(self, source, target, coordinator):
        self.url = source.new_url()
        pairs = {"old": (self.old, self.new), "new": (self.new, self.old)}
        before = self.take_turns()
        holders, tokens, queues = {}, {}, {}
        for name, (first, second) in pairs.items():
            self.must(first, "put", f"/data/{name}", name)
            self.hold_many(first, f"/many/{name}")
            holders[name] = self.start(first, "hold", f"/resource/{name}", name)
            tokens[name] = holders[name].event("held")["token"]
            self.assertIn(BUSY, self.call(second, "hold", f"/resource/{name}", "rival").stderr)
            queues[name] = [
                self.queue(client, f"/mutex/{name}", place)
                for place, client in enumerate((first, second, first), 1)
            ]

        moved = self.must(coordinator, "--json", "migrate", "start", "--to", target.new_url())
        self.assertEqual(json.loads(moved)["phase"], "COMPLETED")

        for name, (_, second) in pairs.items():
            self.assertEqual(self.must(second, "get", f"/data/{name}"), name)
            self.assertEqual(len(self.must(second, "ls", f"/many/{name}").split()), MANY)
            self.assertIn(BUSY, self.call(second, "hold", f"/resource/{name}", "rival").stderr)
            holders[name].interrupt()
            # It was never suspended or lost on the way.
            self.assertEqual(holders[name].reply()["event"], "released")
            successor = self.start(second, "hold", f"/resource/{name}", "successor")
            self.assertGreater(successor.event("held")["token"], tokens[name])
            successor.interrupt()
            self.hand_over(f"/mutex/{name}", queues[name])
        self.assertGreater(self.take_turns()[0], before[-1])

    def hand_over(self, path, queue):
        tokens = []
        for ahead, contender in enumerate(queue):
            tokens.append(int(contender.line()))
            (lock,) = json.loads(self.must(self.new, "--json", "locks", path))["locks"]
            self.assertEqual((len(lock["holders"]), len(lock["waiters"])), (1, 2 - ahead))
            contender.send("")
            self.assertEqual(contender.wait(), 0)
        self.assertTrue(all(a < b for a, b in itertools.pairwise(tokens)), tokens)

    def test_today_moves_them_from_zookeeper_to_oxia(self):
        self.share_and_move(self.zookeeper, self.oxia, self.new)

    def test_today_moves_them_from_oxia_to_etcd(self):
        self.share_and_move(self.oxia, self.etcd, self.new)

    def test_the_release_moves_them_from_zookeeper_to_oxia(self):
        self.share_and_move(self.zookeeper, self.oxia, self.old)

    def test_the_release_moves_them_from_etcd_to_zookeeper(self):
        self.share_and_move(self.etcd, self.zookeeper, self.old)


class RealOxiaMixedFleetTest(MixedFleetTest):
    oxia_kind = "oxia"
