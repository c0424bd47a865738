"""Migrates together with Pulsar's own metadata layer, each side coordinating in turn.

It needs Java 21 or later, and in $PULSAR_CLASSPATH what pulsar/pom.xml resolves to.
"""

import os
import subprocess
import unittest
from pathlib import Path

from bench import service
from tests import harness as servers
from tests.cli.harness import CommandTest, Running, wait_for
from tests.harness.java import recent_java

LOCKS = 20


@unittest.skipUnless(os.environ.get("PULSAR_CLASSPATH"), "$PULSAR_CLASSPATH is not set")
@unittest.skipUnless(recent_java(), "Pulsar needs Java 21 or later")
class PulsarTest(CommandTest):
    kind = "zookeeper"

    def setUp(self):
        super().setUp()
        self.target = self.enterContext(servers.start("serve")).new_url()
        self.call("put", "/ledger", "first")
        self.start_peer()

    def start_peer(self):
        source = Path(__file__).with_name("pulsar") / "Peer.java"
        line = [recent_java(), "-XX:TieredStopAtLevel=1", "-cp", os.environ["PULSAR_CLASSPATH"]]
        line += [str(source), self.url.replace("zk://", "zk:")]
        pipe = subprocess.PIPE
        process = subprocess.Popen(line, stdin=pipe, stdout=pipe, stderr=pipe, bufsize=0)
        self.enterContext(process)
        self.addCleanup(process.kill)
        self.peer = Running(process)
        self.assertEqual(self.answer(), "ready")

    def answer(self):
        while not (line := self.peer.line()).startswith("= "):
            pass
        return line[2:]

    def pulsar(self, line):
        self.peer.send(line)
        return self.answer()

    def move(self, coordinate):
        version = self.pulsar("put /ledger second")
        self.pulsar("ephemeral /brokers/b1 up")
        with service.Service(self.url, rate=50, locks=LOCKS) as running:
            coordinate()
            self.assertEqual(self.json("migrate", "status")["phase"], "COMPLETED")
            self.call("--store", self.target, "put", "/news", "from-the-target")
            wait_for(lambda: self.pulsar("get /news") == "from-the-target")
            findings = running.finish()

        self.assertNotIn("failed", self.pulsar(f"put /ledger third {version}"))
        self.assertIn("BadVersion", self.pulsar(f"put /ledger fourth {version}"))
        self.assertEqual(self.text("--store", self.target, "get", "/ledger"), "third")
        self.assertTrue(self.json("--store", self.target, "stat", "/brokers/b1")["ephemeral"])
        return service.faults(findings, 1, LOCKS)

    def test_our_coordinator_moves_pulsars_client_and_ours(self):
        faults = self.move(lambda: service.migrate(self.url, self.target, "--max-pause", "60s"))
        self.assertEqual(faults, {})

    def test_pulsars_coordinator_moves_its_client_and_ours(self):
        faults = self.move(lambda: self.assertEqual(self.pulsar(f"migrate {self.target}"), "done"))
        # Pulsar's copy does not carry sequence counters.
        faults.pop("sequence_rises", None)
        self.assertEqual(faults, {})

    def test_a_sealed_store_still_forwards_pulsars_client(self):
        service.migrate(self.url, self.target, "--max-pause", "60s")
        self.call("migrate", "seal")
        self.assertNotIn("failed", self.pulsar("put /ledger by-the-running-one"))
        self.peer.process.kill()
        self.start_peer()
        self.assertEqual(self.pulsar("get /ledger"), "by-the-running-one")
        self.assertNotIn("failed", self.pulsar("put /ledger by-a-new-one"))
        self.assertEqual(self.text("--store", self.target, "get", "/ledger"), "by-a-new-one")
