"""Moves of a store whose data other URLs reach too, by a root around or inside its own."""

import json

from tests import harness as servers
from tests.cli.harness import CommandTest, wait_for


class ZooKeeperRootsTest(CommandTest):
    kind = "zookeeper"

    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.elsewhere = cls.enterClassContext(servers.start("etcd"))

    def setUp(self):
        super().setUp()
        self.outer, self.url = self.url, self.url + "/app"
        self.inner = self.url + "/x"
        self.target = self.elsewhere.new_url()
        self.call("put", "/x/a", "before")

    def shell(self, url):
        shell = self.start("--store", url, "--json", "shell")
        self.assertNotIn("error", self.say(shell, "put /probe 1"))
        return shell

    def say(self, shell, line):
        shell.send(line)
        return shell.reply()

    def leave(self, shell):
        shell.send("exit")
        shell.wait()

    def move(self, *words, code=0):
        return self.call("migrate", "start", "--to", self.target, *words, code=code)

    def test_a_running_client_of_another_root_blocks_the_move(self):
        for url in (self.outer, self.inner):
            shell = self.shell(url)
            plan = self.json("migrate", "plan", "--to", self.target, code=4)
            self.assertIn(f"pid {shell.process.pid}", plan["blockers"][0])
            self.move(code=4)
            self.assertNotIn("error", self.say(shell, "put /probe 2"))
            self.leave(shell)
        self.move()

    def test_a_later_client_writes_and_locks_only_outside_the_moved_subtree(self):
        self.call("put", "/kept/a", "before")
        self.move("--exclude", "/kept")
        for url, path in [(self.outer, "/app/x/a"), (self.outer, "/app"), (self.inner, "/a")]:
            self.assertIn(self.target, self.error(1, "--store", url, "put", path, "after"))
            self.error(1, "--store", url, "rm", path)
            self.error(1, "--store", url, "lock", path + "/m", "--no-wait", "--", "true")
        self.error(1, "--store", self.url + "/never/used", "put", "/a", "after")
        self.assertEqual(self.text("--store", self.outer, "get", "/app/x/a"), "before")
        self.call("migrate", "retire")
        self.assertIn("stale", self.error(4, "--store", self.inner, "dump"))
        self.call("--store", self.outer, "put", "/application", "after")
        self.call("--store", self.outer, "put", "/app/kept/a", "after")
        self.call("--store", self.url + "/kept", "put", "/a", "after")

    def test_a_client_that_starts_in_a_pause_writes_again_once_the_move_has_failed(self):
        self.call("migrate", "plan", "--to", self.target)
        flag = {"phase": "PREPARATION", "targetUrl": self.target}
        path = "/app/pulsar/migration-coordinator/migration"
        admin = self.shell(self.outer)
        self.say(admin, f"put {path} '{json.dumps(flag)}'")
        late = self.start("--store", self.outer, "--json", "shell")
        self.assertIn("is moving", self.say(late, "put /app/x/a after")["message"])
        self.say(admin, f"put {path} '{json.dumps(flag | {'phase': 'FAILED'})}'")
        wait_for(lambda: "error" not in self.say(late, "put /app/x/a after"))

    def test_the_pause_of_a_dead_coordinator_stops_no_one(self):
        self.call("migrate", "plan", "--to", self.target)
        flag = {"phase": "COPYING", "targetUrl": self.target, "attempt": "dead"}
        path = "/app/pulsar/migration-coordinator/migration"
        self.call("--store", self.outer, "put", path, json.dumps(flag))
        for url in (self.outer + "/app/x", self.outer):
            self.call("--store", url, "put", "/app/a", "after")

    def test_a_later_move_may_lead_into_the_moved_root(self):
        self.move()
        self.call("--store", self.target, "migrate", "start", "--to", self.url + "/back")
        self.call("restore", stdin=self.call("dump").stdout)
        self.call("put", "/x/a", "after")
        self.call("--store", self.url + "/back/x", "put", "/b", "after")
        self.assertEqual(self.text("--store", self.url + "/back", "get", "/x/a"), "after")

    def test_after_a_move_back_every_root_takes_writes_again(self):
        self.move()
        self.assertEqual(len(self.notices()), 1)
        outer = self.start("--store", self.outer, "--json", "shell")
        self.assertIn("has moved", self.say(outer, "put /app/x/a after")["message"])
        back = "--store", self.target, "migrate", "start", "--to", self.url, "--replace"
        self.call("--store", self.target + "/x", "put", "/b", "meanwhile")
        self.call(*back, "--rehearse", "--reuse-target")
        self.assertIn(self.target, self.error(1, "--store", self.inner, "put", "/a", "after"))
        self.call(*back)
        wait_for(lambda: "error" not in self.say(outer, "put /app/x/a after"))
        self.call("--store", self.inner, "put", "/c", "after")
        self.assertEqual(self.text("--store", self.inner, "ls", "/").split(), ["a", "b", "c"])
        self.leave(outer)
        self.assertEqual(self.notices(), [])

    def notices(self):
        """They are hidden from the root's own clients, and not from those of the one above."""
        top, _, name = self.outer.rpartition("/")
        return self.text("--store", top, "ls", f"/{name}/.metastore/inner").split()

    def test_stale_data_of_an_inner_root_is_not_moved_again(self):
        self.move()
        onward = ["--store", self.outer, "migrate", "start", "--to", self.elsewhere.new_url()]
        self.assertIn("has moved", self.error(4, *onward))
        self.call(*onward, "--exclude", "/app")

    def test_tokens_of_an_inner_root_rise_in_the_target(self):
        def token(url):
            return int(self.text("--store", url, "lock", "/m", "--", "printenv", "METASTORE_FENCE"))

        self.call("shell", stdin=b"put /pad x\n" * 300)
        before = token(self.inner)
        self.move()
        self.assertGreater(token(self.target + "/x"), before)


class EtcdRootsTest(ZooKeeperRootsTest):
    kind = "etcd"
