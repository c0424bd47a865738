"""Runs `./dev demo pulsar` against `metastore serve`, and checks that its counting sees faults."""

import subprocess
import sys
import unittest

from examples.pulsar.tally import Tally
from tests.harness import pulsar
from tests.harness.base import ROOT


class PulsarDemoTest(unittest.TestCase):
    def test_a_broker_and_a_bookie_move_while_messages_flow(self):
        pulsar.java()  # skips the test if Java or the jars are missing
        line = [sys.executable, "-m", "examples.pulsar.demo", "serve"]
        done = subprocess.run(line, cwd=ROOT, capture_output=True, text=True, check=False)
        self.assertEqual(done.returncode, 0, done.stdout + done.stderr)


def tally(*lines):
    return Tally([line.split() for line in lines])


class TallyTest(unittest.TestCase):
    def test_an_accepted_message_is_lost_unless_both_readers_get_it(self):
        events = ["offered c-1", "accepted c-1", "received c-1 live"]
        self.assertEqual(tally(*events).lost(), {"c-1"})
        self.assertEqual(tally(*events, "received c-1 replay").lost(), set())

    def test_an_unanswered_commit_is_delivered_whole_or_not_at_all(self):
        events = ["offered s-1.a", "offered s-1.b"]
        self.assertEqual(tally(*events).lost(), set())
        events += ["received s-1.a live", "received s-1.a replay"]
        self.assertEqual(tally(*events).lost(), {"s-1.b"})

    def test_a_message_is_doubled_once_it_is_acknowledged_or_if_it_is_stored_twice(self):
        live, replay = "received c-1 live", "received c-1 replay"
        self.assertEqual(tally(live, live, replay).doubled, set())
        self.assertEqual(tally(live, "consumed c-1 live", live).doubled, {"c-1"})
        self.assertEqual(tally(replay, replay).doubled, {"c-1"})

    def test_an_aborted_message_must_not_be_delivered(self):
        self.assertEqual(tally("aborted s-1.a", "received s-1.a replay").uncommitted(), {"s-1.a"})
