"""Oxia's official Python client against `metastore serve`, with our command on the other side."""

import importlib.util
import subprocess
import unittest

from tests import harness as servers

# One that is installed but cannot be imported fails the tests. Release 0.2.1 needs
# betterproto2 < 0.10 and xxhash < 4, and does not say so.
INSTALLED = importlib.util.find_spec("oxia") is not None
if INSTALLED:
    import oxia


@unittest.skipUnless(INSTALLED, "Oxia's Python client is not installed; .ci/run installs it")
class ServedTest(unittest.TestCase):
    shards: int

    @classmethod
    def setUpClass(cls):
        cls.server = cls.enterClassContext(servers.start("serve", shards=str(cls.shards)))

    def setUp(self):
        self.url = self.server.new_url()
        self.client = self.enterContext(self.connect())

    def connect(self):
        return oxia.Client(self.server.address(), namespace=self.url.rsplit("/", 1)[1])

    def ours(self, *words):
        line = [servers.command(), "--store", self.url, *words]
        return subprocess.run(line, check=True, capture_output=True, text=True, timeout=60).stdout


class OneShardTest(ServedTest):
    """The Python client routes keys by XXH64, where Oxia's other clients and ours use XXH3.

    So it finds another client's keys only in a namespace of one shard.
    """

    shards = 1

    def test_each_reads_what_the_other_wrote(self):
        names = [f"record-{number}" for number in range(8)]
        for name in names:
            self.client.put(f"/theirs/{name}", f"their {name}")
            self.ours("put", f"/ours/{name}", f"our {name}")

        self.assertEqual(self.ours("ls", "/theirs").split(), names)
        self.assertEqual(self.client.list("/ours/", "/ours//"), [f"/ours/{n}" for n in names])
        for name in names:
            self.assertEqual(self.ours("get", f"/theirs/{name}").strip(), f"their {name}")
            self.assertEqual(self.client.get(f"/ours/{name}")[1], f"our {name}".encode())

    def test_our_write_defeats_its_stale_version(self):
        _, version = self.client.put("/a", "1")
        self.ours("put", "/a", "2")
        with self.assertRaises(oxia.ex.UnexpectedVersionId):
            self.client.put("/a", "3", expected_version_id=version.version_id())


class SeveralShardsTest(ServedTest):
    shards = 4

    def test_it_hears_of_our_changes(self):
        notifications = self.client.get_notifications()
        self.addCleanup(notifications.close)
        self.ours("put", "/a", "1")
        self.ours("put", "/a", "2")
        self.ours("rm", "/a")

        about_a = (each.notification_type() for each in notifications if each.key() == "/a")
        kinds = oxia.NotificationType
        self.assertEqual(
            [next(about_a) for _ in range(3)],
            [kinds.KEY_CREATED, kinds.KEY_MODIFIED, kinds.KEY_DELETED],
        )

    def test_its_ephemeral_record_ends_with_it(self):
        with self.connect() as holder:
            holder.put("/up/python", "here", ephemeral=True)
            self.assertEqual(self.ours("ls", "/up").split(), ["python"])
        with self.assertRaises(oxia.ex.KeyNotFound):
            self.client.get("/up/python")

    def test_ranges_and_neighbours_span_the_shards(self):
        for name in "acegik":
            self.client.put(name, name)
        self.assertEqual(self.client.get("f", comparison_type=oxia.ComparisonType.FLOOR)[0], "e")
        self.assertEqual(self.client.get("g", comparison_type=oxia.ComparisonType.HIGHER)[0], "i")

        self.client.delete_range("c", "i")
        scanned = [value for _, value, _ in self.client.range_scan("a", "z")]
        self.assertEqual(scanned, [b"a", b"i", b"k"])

    def test_sequence_keys_rise_and_are_announced(self):
        def append():
            return self.client.put("log", "x", partition_key="p", sequence_keys_deltas=[3])[0]

        self.assertEqual(append(), "log-00000000000000000003")
        updates = self.client.get_sequence_updates("log", partition_key="p")
        self.addCleanup(updates.close)
        self.assertEqual(next(updates), "log-00000000000000000003")
        self.assertEqual(append(), "log-00000000000000000006")
        self.assertEqual(next(updates), "log-00000000000000000006")
