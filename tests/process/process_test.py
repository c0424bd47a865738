"""Forks, exits and shortages, on every backend. scenarios.cc has the programs."""

import os
import subprocess
import tempfile
import unittest
from pathlib import Path

from tests import harness as servers

PATIENCE = 90


class Scenarios:
    runs_in_a_child = False

    def new_url(self):
        return self.server.new_url()

    def credentials(self):
        return {}

    def play(self, name, number=0):
        line = [servers.built("tests/process/scenarios"), name, self.new_url(), str(number)]
        environment = os.environ | self.credentials()
        done = subprocess.run(line, capture_output=True, env=environment, timeout=PATIENCE)
        self.assertEqual(done.returncode, 0, f"{name} {number}: {done.stderr.decode()}")

    def test_a_child_gets_errors_from_inherited_handles_and_leaves_the_parent_unharmed(self):
        self.play("fork-with-handles")

    def test_a_child_opens_its_own_store_or_is_told_why_not(self):
        self.play("open-in-child", int(self.runs_in_a_child))

    def test_a_child_of_a_callback_runs_no_more_of_them(self):
        self.play("fork-in-callback")

    def test_a_child_does_not_keep_the_store_from_its_parent(self):
        self.play("reopen-while-child-lives")

    def test_the_process_may_exit_at_any_point(self):
        for name in "with-static-handles", "while-busy", "while-opening", "in-listener":
            with self.subTest(name):
                self.play(f"exit-{name}")

    def test_handles_may_outlive_their_store(self):
        self.play("outlive-store")

    def test_a_shortage_gives_a_status_and_passes(self):
        for name in "descriptors", "threads", "descriptors-later", "threads-later":
            for spare in 0, 1, 2, 3, 4, 7, 11:
                with self.subTest(name, spare=spare):
                    self.play(f"few-{name}", spare)


class GrpcScenarios(Scenarios):
    def test_a_later_store_needs_no_threads_but_its_own(self):
        self.play("reopen-with-threads-only-for-the-store")

    def test_connections_work_until_the_end_of_exit(self):
        self.play("connect-late-in-exit")


class MemoryTest(Scenarios, unittest.TestCase):
    runs_in_a_child = True

    def new_url(self):
        return "memory:"


class RocksDbTest(Scenarios, unittest.TestCase):
    def new_url(self):
        return f"rocksdb:{self.enterContext(tempfile.TemporaryDirectory())}"


class ZooKeeperTest(Scenarios, unittest.TestCase):
    runs_in_a_child = True

    @classmethod
    def setUpClass(cls):
        cls.server = cls.enterClassContext(servers.start("zookeeper"))

    def new_url(self):
        # A name takes a thread to look up.
        return self.server.new_url().replace("127.0.0.1", "localhost")


class OxiaProtocolTest(GrpcScenarios, unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.server = cls.enterClassContext(servers.start("serve", data=""))


class EtcdOverTlsTest(GrpcScenarios, unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.server = cls.enterClassContext(servers.start("etcd", tls="server"))

    def credentials(self):
        file = Path(self.server.folder, "credentials")
        file.write_text(f"[{self.server.url('')}]\nca_file = {self.server.pem('trusted')}\n")
        return {"CREDENTIALS": str(file)}
