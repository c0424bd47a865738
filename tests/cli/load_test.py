"""The command under load on each real server. CI also runs this on the optimised build."""

from tests import harness as servers
from tests.cli.harness import CommandTest


class LoadTest(CommandTest):
    kind = None

    def load(self, kind, *more):
        self.url = self.enterContext(servers.start(kind)).new_url()
        for work in "put", "get", "conflict", "mutex", *more:
            with self.subTest(work):
                figures = self.json("bench", work, "--duration", "200ms", "--records", "2000")
                self.assertGreater(figures["operations"], 0)
        self.assertEqual(self.text("ls", "/"), "")

    def test_zookeeper(self):
        self.load("zookeeper", "txn")

    def test_etcd(self):
        self.load("etcd", "txn")

    def test_serve(self):
        self.load("serve")
        self.assertIn("no transactions", self.error(1, "bench", "txn"))
        self.assertEqual(self.text("ls", "/"), "")
