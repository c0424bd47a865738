"""Moves a running service between real servers, in every direction."""

import contextlib
import itertools
import subprocess
import tempfile
import unittest

from bench import service
from tests import harness as servers

LOCKS = 50


def command(url, *words):
    line = [servers.command(), "--store", url, *words]
    return subprocess.run(line, capture_output=True, text=True, check=True, timeout=120).stdout


class MoveCase(unittest.TestCase):
    def move(self, *stores):
        urls = [store.new_url() for store in stores]
        service.fill(urls[0], 1200)
        with service.Service(urls[0], rate=100, locks=LOCKS) as running:
            for source, target in itertools.pairwise(urls):
                report = service.migrate(source, target, "--max-pause", "60s")
                self.assertEqual(report["phase"], "COMPLETED")
            findings = running.finish()
        self.assertEqual(service.faults(findings, len(urls) - 1, LOCKS), {})
        self.assertEqual(command(urls[-1], "ls", "-R", "/data").count("/r"), 1200)


class OxiaMoveTest(MoveCase):
    """`metastore serve` stands for Oxia. The subclass uses Oxia's own server."""

    oxia_kind = "serve"

    @classmethod
    def setUpClass(cls):
        cls.oxia = cls.enterClassContext(servers.start(cls.oxia_kind))
        cls.zookeeper = cls.enterClassContext(servers.start("zookeeper"))
        cls.etcd = cls.enterClassContext(servers.start("etcd"))

    def test_zookeeper_to_oxia(self):
        self.move(self.zookeeper, self.oxia)

    def test_oxia_to_zookeeper(self):
        self.move(self.oxia, self.zookeeper)

    def test_etcd_to_oxia(self):
        self.move(self.etcd, self.oxia)

    def test_oxia_to_etcd(self):
        self.move(self.oxia, self.etcd)

    def test_zookeeper_to_oxia_and_back_to_a_new_chroot(self):
        self.move(self.zookeeper, self.oxia, self.zookeeper)


class RealOxiaMoveTest(OxiaMoveTest):
    oxia_kind = "oxia"


class OtherMoveTest(MoveCase):
    def test_zookeeper_to_etcd_and_etcd_to_zookeeper(self):
        with servers.start("zookeeper") as zookeeper, servers.start("etcd") as etcd:
            self.move(zookeeper, etcd)
            self.move(etcd, zookeeper)

    def test_a_rocksdb_folder_moves_offline_and_then_forwards(self):
        with contextlib.ExitStack() as stack:
            source = "rocksdb:" + stack.enter_context(tempfile.TemporaryDirectory())
            target = stack.enter_context(servers.start("serve")).new_url()
            command(source, "put", "/a/b", "moved")
            service.migrate(source, target, "--offline")
            command(source, "put", "/c", "forwarded")
            self.assertEqual(command(target, "get", "/a/b"), "moved")
            self.assertEqual(command(target, "get", "/c"), "forwarded")
