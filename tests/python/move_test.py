"""A Python worker and a C++ worker share a mutex and an election through a live move."""

import collections
import itertools
import subprocess
import sys
import threading
import unittest
from pathlib import Path

import metastore

from tests import harness as servers

from .support import PATIENCE, wait_until

# worker.py says what these mean.
Line = collections.namedtuple("Line", "token start end count what name")


class Worker:
    def __init__(self, program, url, name):
        self.name, self.lines = name, []
        self.process = subprocess.Popen([*program, url, name], stdout=subprocess.PIPE, text=True)
        self.reader = threading.Thread(target=self.read)
        self.reader.start()

    def read(self):
        for line in self.process.stdout:
            if line.endswith("\n"):
                what, *numbers = line.split()
                self.lines.append(Line(*map(int, numbers), what, self.name))

    def wait_for(self, what, times=1):
        """Gives the latest line of that kind, once it has printed so many more."""

        def found():
            assert self.process.poll() is None, f"the {self.name} worker has ended"
            return [line for line in self.lines[seen:] if line.what == what]

        seen = len(self.lines)
        wait_until(lambda: len(found()) >= times)
        return found()[-1]

    def stop(self):
        self.process.kill()
        self.reader.join()
        self.process.wait()
        self.process.stdout.close()


class MoveTest(unittest.TestCase):
    """`metastore serve` stands for Oxia. The subclass uses Oxia's own server."""

    oxia_kind = "serve"

    def test_the_leader_and_the_mutex_ride_from_zookeeper_to_oxia(self):
        target = self.enterContext(servers.start(self.oxia_kind)).new_url()
        zookeeper = self.enterContext(servers.start("zookeeper"))
        source = zookeeper.new_url()
        store = self.enterContext(metastore.connect(source))
        store.put("/count", b"0")
        config, events = store.config("/config"), store.on_session_event()
        python = Worker([sys.executable, Path(__file__).with_name("worker.py")], source, "python")
        self.addCleanup(python.stop)
        cxx = Worker([servers.built("tests/python/worker")], source, "c++")
        self.addCleanup(cxx.stop)

        def hand_over(leader, follower):
            config.set("resting", follower.name)
            follower.wait_for("rests")
            token = leader.wait_for("leads").token
            config.unset("resting")
            follower.wait_for("follows", 5)
            return token

        terms = [hand_over(cxx, python), hand_over(python, cxx)]
        move = [servers.command(), "--store", source, "migrate", "start", "--to", target]
        subprocess.run(move, check=True, timeout=3 * PATIENCE)
        zookeeper.kill()
        self.assertEqual(python.wait_for("leads", 5).token, terms[-1])
        self.assertEqual(store.info().url, target)
        self.assertEqual(events.get(PATIENCE).cause, metastore.SessionCause.MIGRATION)
        terms += [hand_over(cxx, python), hand_over(python, cxx)]

        with store.mutex("/mutex").lock(timeout=PATIENCE):
            for worker in python, cxx:
                self.assertIsNone(worker.process.poll())
                worker.stop()
            total = int(store.get("/count", fresh=True).value)
        lines = sorted(python.lines + cxx.lines)

        # In the order of their tokens, the holds follow each other and lose no count.
        holds = [line for line in lines if line.what == "held"]
        self.assertEqual([hold.count for hold in holds], list(range(1, total + 1)))
        for earlier, later in itertools.pairwise(holds):
            self.assertTrue(0 < earlier.token < later.token and earlier.end < later.start)

        # So do the terms, each of which had one leader.
        self.assertEqual(terms, sorted(set(terms)))
        leads = [line for line in lines if line.what == "leads"]
        for earlier, later in itertools.pairwise(leads):
            if earlier.token == later.token:
                self.assertEqual(earlier.name, later.name)
            else:
                self.assertLess(earlier.start, later.end)


class RealOxiaMoveTest(MoveTest):
    oxia_kind = "oxia"
