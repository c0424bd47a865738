"""The storage node example moves from ZooKeeper to Oxia to etcd as nodes are killed and frozen."""

import itertools
import json
import signal
import subprocess
import threading
import unittest
from concurrent.futures import ThreadPoolExecutor

from tests import harness as servers
from tests.cli.harness import PATIENCE, Running, wait_for

SHARDS = "0123"
MOST_MOVE_TRIES = 10


def relayed_url(system):
    return system.new_url().replace(system.address(), system.front())


class StorageNodeTest(unittest.TestCase):
    def setUp(self):
        self.nodes = {}
        self.values = (f"value-{number}" for number in itertools.count())
        # By shard: the last acknowledged value, and those of later writes that may have applied.
        self.possible = {}

    def start_oxia(self):
        try:
            # A lone server would tell clients its own address, and so lead them past the relay.
            return servers.start("oxia", links="relayed", cluster="true")
        except servers.MissingProgram:
            return servers.start("serve", links="relayed")

    def command(self, *words, url=None, check=True):
        line = [servers.command(), "--store", url or self.url, *words]
        done = subprocess.run(line, capture_output=True, text=True, timeout=2 * PATIENCE)
        self.assertTrue(done.returncode == 0 or not check, done.stderr)
        return done

    def start_node(self, name):
        """Every node is given the first URL, even after the moves."""
        line = [servers.built("examples/storage_node/storage_node"), self.first_url, name]
        pipe = subprocess.PIPE
        process = subprocess.Popen(line, stdin=pipe, stdout=pipe, stderr=pipe, bufsize=0)
        self.enterContext(process)
        self.addCleanup(process.kill)
        self.nodes[name] = Running(process)

    def try_write(self, name, shard):
        value = next(self.values)
        self.nodes[name].send(f"{shard} {value}")
        answer = self.nodes[name].line()
        if answer == "written":
            self.possible[shard] = {value}
        elif "does not own" not in answer and "was refused" not in answer:
            self.possible.setdefault(shard, set()).add(value)
        return answer == "written"

    def write(self, shard, without=None):
        """Returns the node that acknowledged it."""
        names = [name for name in self.nodes if name != without]
        writers = []

        def written():
            writers.extend(itertools.islice((n for n in names if self.try_write(n, shard)), 1))
            return writers

        wait_for(written)
        return writers[0]

    def check_data(self):
        for shard, possible in self.possible.items():
            self.assertIn(self.command("get", f"/storage/data/{shard}").stdout, possible, shard)

    def write_all(self, without=None):
        self.check_data()
        for shard in SHARDS:
            self.write(shard, without)

    def await_balance(self):
        """Returns the owner of each shard, once the nodes have shared them out."""

        def owners():
            shards = {}
            for name, node in self.nodes.items():
                node.send("")
                shards |= dict.fromkeys(node.line().partition(":")[2].split(), name)
            return shards

        balanced = dict(zip(SHARDS, itertools.cycle(sorted(self.nodes))))
        wait_for(lambda: owners() == balanced)
        return balanced

    def kill_the_controller(self):
        def controls(node):
            node.send("")
            return node.line().startswith("controller")

        found = []
        wait_for(lambda: found.extend(n for n in self.nodes if controls(self.nodes[n])) or found)
        self.nodes.pop(found[0]).process.kill()
        return found[0]

    def freeze_an_owner_in_mid_write(self, links):
        """Its write has left it, and reaches the server only after its successor's."""
        name = self.await_balance()["1"]
        self.write("1")
        node, held = self.nodes[name], threading.Event()

        def carries_the_write(link):
            if b"deposed" in link.latest:
                held.set()
            return b"deposed" in link.latest

        links.cut(carries_the_write)
        node.send("1 deposed")
        self.assertTrue(held.wait(PATIENCE))
        node.process.send_signal(signal.SIGSTOP)
        self.write_all(without=name)
        links.heal(reset=False)
        self.check_data()
        node.process.send_signal(signal.SIGCONT)
        self.assertNotEqual(node.line(), "written")
        self.await_balance()
        self.check_data()

    def move(self, target):
        """Starts again until it succeeds, as an operator would."""
        for _ in range(MOST_MOVE_TRIES):
            done = self.command("migrate", "start", "--to", target, check=False)
            if done.returncode == 0:
                return
        self.fail(done.stderr)

    def move_under_faults(self, target):
        """One node is killed and another frozen as the move begins, and the third takes writes."""
        killed = self.kill_the_controller()
        frozen = min(self.nodes)
        self.nodes[frozen].process.send_signal(signal.SIGSTOP)
        with ThreadPoolExecutor(1) as pool:
            moving = pool.submit(self.move, target)
            while not moving.done():
                self.write_all(without=frozen)
            moving.result()
        status = json.loads(self.command("--json", "migrate", "status").stdout)
        self.assertEqual(status["phase"], "COMPLETED")
        self.url = target
        self.write_all(without=frozen)
        self.nodes[frozen].process.send_signal(signal.SIGCONT)
        self.start_node(killed)
        self.await_balance()
        self.write_all()

    def test_no_acknowledged_write_is_lost_and_no_deposed_owners_write_lands(self):
        systems = [
            self.enterContext(servers.start("zookeeper", links="relayed")),
            self.enterContext(self.start_oxia()),
            self.enterContext(servers.start("etcd", links="relayed")),
        ]
        self.url = self.first_url = relayed_url(systems[0])
        for name in "abc":
            self.start_node(name)
        for system in systems:
            if system is not systems[0]:
                self.move_under_faults(relayed_url(system))
            self.freeze_an_owner_in_mid_write(system.links)
