"""migrate, dump, restore and ensemble."""

import os
import signal

from tests import harness as servers
from tests.cli.harness import CommandTest, wait_for


class MigrateTest(CommandTest):
    kind = "zookeeper"

    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.oxia = cls.enterClassContext(servers.start("serve"))

    def setUp(self):
        super().setUp()
        self.target = self.oxia.new_url()
        self.call("put", "/a", "1")

    def test_an_operator_plans_rehearses_moves_and_retires(self):
        hold = self.start("hold", "/lock", "node", "--json")
        hold.event("held")
        plan = self.json("migrate", "plan", "--to", self.target)
        self.assertEqual((len(plan["participants"]), plan["blockers"]), (1, []))
        self.assertGreater(plan["records"], 0)
        self.call("migrate", "start", "--to", self.target, "--rehearse")
        self.assertEqual(self.text("ls", "/", "--store", self.target), "")

        report = self.json("migrate", "start", "--to", self.target)
        self.assertEqual((report["phase"], report["target"]), ("COMPLETED", self.target))
        self.assertLessEqual({"records", "pause_ms"}, report.keys())
        status = self.json("migrate", "status")
        expected = {"phase": "COMPLETED", "target": self.target, "waiting_for": []}
        self.assertLessEqual(expected.items(), status.items())
        self.assertEqual(self.text("get", "/lock", "--store", self.target), "node")
        self.assertEqual(self.json("migrate", "verify", "--to", self.target)["differences"], [])
        self.error(4, "migrate", "abort")

        self.call("put", "/a", "2")
        self.assertEqual(self.text("get", "/a", "--store", self.target), "2")
        (difference,) = self.json("migrate", "verify", "--to", self.target, code=4)["differences"]
        self.assertIn("/a", difference)
        self.assertEqual(len(self.json("migrate", "retire", code=4)["clients"]), 1)
        self.assertEqual(hold.interrupt(), 0)
        self.assertEqual(self.json("migrate", "retire"), {"clients": [], "changed": []})

    def test_a_target_with_records_is_a_blocker(self):
        self.call("put", "/theirs", "x", "--store", self.target)
        self.assertTrue(self.json("migrate", "plan", "--to", self.target, code=4)["blockers"])
        self.assertIn(self.target, self.error(4, "migrate", "start", "--to", self.target))
        self.assertEqual(self.text("ls", "/", "--store", self.target), "theirs\n")

    def test_ctrl_c_aborts_and_leaves_the_target_fit_for_another_try(self):
        hold = self.start("hold", "/lock", "node", "--json", "--session-timeout", "2m")
        hold.event("held")
        os.kill(hold.process.pid, signal.SIGSTOP)
        migration = self.start("migrate", "start", "--to", self.target, "--max-pause", "1m")
        wait_for(lambda: self.json("migrate", "status")["waiting_for"])
        self.assertEqual(migration.interrupt(), 4)
        os.kill(hold.process.pid, signal.SIGCONT)
        self.assertFalse(self.json("migrate", "status")["running"])
        self.call("put", "/a", "2")
        self.call("migrate", "start", "--to", self.target)
        self.assertEqual(self.text("get", "/a", "--store", self.target), "2")

    def test_progress_is_redrawn_on_a_terminal_and_plain_elsewhere(self):
        plain = self.call("migrate", "start", "--to", self.target, "--rehearse").stderr
        self.assertIn(b"\ncopying", plain)
        self.assertNotIn(b"\x1b", plain)
        _, _, screen = self.on_terminal("migrate", "start", "--to", self.target)
        drawn = screen.until(b"\r\x1b[Kmoved ")
        self.assertIn(b"\r\x1b[Kcopying", drawn)
        self.assertNotIn(b"\n", drawn)

    def test_a_dump_restores_by_pipe_and_overwrites_only_when_told(self):
        self.call("put", "/bytes", "-", stdin=b"\xff\x00")
        dump = self.call("dump").stdout
        self.url = self.target
        self.assertGreaterEqual(self.json("restore", stdin=dump)["records"], 2)
        self.assertEqual(self.call("get", "/bytes").stdout, b"\xff\x00")
        self.call("put", "/a", "newer")
        self.error(4, "restore", stdin=dump)
        self.assertEqual(self.text("get", "/a"), "newer")
        self.call("restore", "--overwrite", stdin=dump)
        self.assertEqual(self.text("get", "/a"), "1")

    def test_a_truncated_file_restores_nothing(self):
        file = self.folder / "dump.jsonl"
        file.write_bytes(self.call("dump").stdout[:-5])
        self.url = self.target
        self.assertRegex(self.error(2, "restore", str(file)), r"line \d+")
        self.assertEqual(self.text("ls", "/"), "")


class BenchTest(CommandTest):
    def test_each_work_is_measured_and_leaves_nothing_behind(self):
        for work in "put", "get", "conflict", "mutex", "cached":
            figures = self.json("bench", work, "--duration", "200ms", "--records", "20")
            self.assertGreater(figures["operations"], 0)
            self.assertLessEqual(figures["p50_us"], figures["p99_us"])
            self.assertEqual(self.text("ls", "/"), "")

    def test_it_keeps_away_from_records_that_are_not_its_own(self):
        self.call("put", "/mine/1", "precious")
        self.assertIn("/mine exists", self.error(4, "bench", "put", "--path", "/mine"))
        self.assertEqual(self.text("get", "/mine/1"), "precious")


class EnsembleTest(CommandTest):
    kind = None

    def test_a_server_leaves_and_joins(self):
        ensemble = self.enterContext(servers.start("zookeeper", nodes=3))
        self.url = f"zk://{ensemble.addresses()}"
        credentials = self.folder / "credentials"
        credentials.write_text(f"[{self.url}]\nusername = super\npassword = secret\n")
        node = (ensemble.leader() + 1) % 3

        def members(*words):
            shown = self.json("ensemble", *words, "--credentials", str(credentials))
            return shown["version"], {server["id"] for server in shown["servers"]}

        first, everyone = members("show")
        self.assertEqual(everyone, {1, 2, 3})
        second, remaining = members("remove", str(node + 1))
        self.assertEqual(remaining, everyone - {node + 1})
        self.assertGreater(second, first)
        self.assertEqual(members("add", ensemble.member(node))[1], everyone)
