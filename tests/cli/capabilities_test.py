"""info, the times in stat and ls -l, and a move that would take a capability away."""

import datetime

from tests import harness as servers
from tests.cli.harness import CommandTest


class EtcdTest(CommandTest):
    kind = "etcd"

    def test_info_has_the_version_and_the_capabilities(self):
        info = self.json("info")
        self.assertRegex(info.pop("server_version"), r"^3\.\d+\.\d+$")
        expected = {"backend": "etcd", "url": self.url, "forwarded_from": []}
        can = {"guarded_writes": True, "transactions": True, "ordered_sequences": True}
        self.assertEqual(info, expected | can)

    def test_a_long_listing_has_implied_parents_and_no_times(self):
        self.call("put", "/t/b/x", "four")
        version = self.json("put", "/t/a", "12")["version"]
        stat = self.json("stat", "/t/a")
        self.assertFalse({"created", "modified"} & stat.keys())
        expected = {"children": ["a", "b"], "records": [stat, {"path": "/t/b", "child_count": 1}]}
        self.assertEqual(self.json("ls", "-l", "/t"), expected)
        self.assertEqual(
            [line.split() for line in self.text("ls", "-l", "/t").splitlines()],
            [
                ["persistent", "2", "0", version, "-", "-", "a"],
                ["implied", "-", "1", "-", "-", "-", "b"],
            ],
        )
        everything = self.json("ls", "-l", "-R", "/")
        self.assertEqual(everything["children"], self.json("ls", "-R", "/")["children"])
        self.assertEqual(everything["records"][-1]["size"], 4)

    def test_a_long_listing_goes_past_one_page(self):
        names = [f"n{number:04}" for number in range(1050)]
        self.call("shell", stdin="".join(f"put /p/{name} x\n" for name in names).encode())
        self.assertEqual(self.json("ls", "-l", "/p")["children"], names)


class ZooKeeperTest(CommandTest):
    kind = "zookeeper"

    def test_stat_and_a_long_listing_have_the_times(self):
        self.call("put", "/t/a", "1")
        first = self.json("stat", "/t/a")
        self.call("put", "/t/a", "2")
        second = self.json("stat", "/t/a")
        self.assertRegex(first["created"], r"^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z$")
        created = datetime.datetime.fromisoformat(first["created"])
        self.assertEqual(round((datetime.datetime.now(datetime.UTC) - created).seconds / 3600), 0)
        self.assertEqual((first["modified"], second["created"]), (first["created"],) * 2)
        self.assertGreater(second["modified"], second["created"])
        self.assertEqual(self.json("ls", "-l", "/t")["records"], [second])

    def test_a_move_that_takes_a_capability_away_needs_the_operators_word(self):
        target = self.enterContext(servers.start("serve")).new_url()
        before = self.json("info")
        self.assertRegex(before["server_version"], r"^3\.\d+\.\d+$")
        self.assertEqual((before["backend"], before["ordered_sequences"]), ("zk", True))
        shell = self.start("shell", "--json")
        shell.send("put /log/e- x --sequential")
        shell.reply()

        (blocker,) = self.json("migrate", "plan", "--to", target, code=4)["blockers"]
        self.assertIn("ordered_sequences", blocker)
        self.assertIn(f"pid {shell.process.pid}", blocker)
        start = ["migrate", "start", "--to", target]
        self.assertIn("ordered_sequences", self.error(4, *start))
        self.assertIn("ordered_sequences", self.error(2, *start, "--drop-capability", "order"))
        self.call(*start, "--drop-capability", "ordered_sequences")

        shell.send("put /log/e- y --sequential")
        self.assertIn("path", shell.reply())
        expected = {"backend": "oxia", "server_version": None, "ordered_sequences": False}
        expected |= {"url": target, "forwarded_from": [self.url]}
        self.assertLessEqual(expected.items(), self.json("info").items())
        self.assertIn(f"forwarded_from: {self.url}\n", self.text("info"))
