"""A client that holds nothing keeps its session without writing to the servers' log."""

import re

from tests.cli.harness import CommandTest, wait_for


class ZooKeeperTest(CommandTest):
    kind = "zookeeper"

    def figure(self, name):
        return int(re.search(rf"^{name}: (\w+)", self.server._ask(0, "srvr"), re.MULTILINE)[1], 0)

    def writes_during_requests(self, count):
        """Each look at the figures is a request too, so only the client's own are counted."""

        def received():
            return sum(map(int, re.findall(r"recved=(\d+),.*sid=", self.server._ask(0, "cons"))))

        zxid, before = self.figure("Zxid"), received()
        wait_for(lambda: received() >= before + count)
        return self.figure("Zxid") - zxid

    def test_heartbeats_are_committed_only_while_a_record_rests_on_them(self):
        shell = self.start("shell", "--json", "--session-timeout", "2s")

        def run(line):
            shell.send(line)
            self.assertNotIn("error", shell.reply())

        run("put /a x --ephemeral")
        self.assertGreater(self.writes_during_requests(10), 3)
        run("rm /a")
        members = self.json("ls", "/.metastore/members")["children"]
        self.writes_during_requests(3)
        self.assertEqual(self.writes_during_requests(25), 0)
        self.assertEqual(self.json("ls", "/.metastore/members")["children"], members)
