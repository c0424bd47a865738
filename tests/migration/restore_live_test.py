"""A restore into a store that has moved, or that is in use."""

from tests.cli.harness import CommandTest


class ForwardedRestoreTest(CommandTest):
    kind = None

    def setUp(self):
        super().setUp()
        self.url = f"rocksdb:{self.folder}/old"
        self.live = f"rocksdb:{self.folder}/live"
        self.call("put", "/a", "before")
        self.dump = self.call("dump").stdout
        self.call("migrate", "start", "--to", self.live, "--offline")
        self.call("put", "/b", "since")

    def test_it_prunes_only_under_the_live_stores_own_url(self):
        self.assertIn(self.live, self.error(2, "restore", "--prune", stdin=self.dump))
        self.assertEqual(self.text("ls", "/"), "a\nb\n")
        self.call("--store", self.live, "restore", "--prune", stdin=self.dump)
        self.assertEqual(self.text("ls", "/"), "a\n")

    def test_it_names_the_store_that_it_writes(self):
        self.call("rm", "/a")
        self.assertIn(self.live, self.call("restore", stdin=self.dump).stderr.decode())
        self.assertEqual(self.text("--store", self.live, "ls", "/"), "a\nb\n")


class BusyRestoreTest(CommandTest):
    def test_it_says_when_a_running_client_keeps_the_tokens_from_rising(self):
        self.call("put", "/a", "before")
        dump = self.call("dump").stdout
        self.assertNotIn(b"tokens", self.call("restore", stdin=dump).stderr)
        dump = self.call("dump").stdout
        self.start("lock", "/l", "--", "sh", "-c", "echo held; cat").line()
        self.assertIn(b"tokens were not raised", self.call("restore", stdin=dump).stderr)
