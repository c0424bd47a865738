"""etcd's own client and the `metastore` command each read what the other wrote."""

import json
import subprocess
import unittest

from tests import harness as servers
from tests.harness import etcd

EVERY_BYTE = bytes(range(256))


class InteropTest(unittest.TestCase):
    server: etcd.Server

    @classmethod
    def setUpClass(cls):
        cls.server = cls.enterClassContext(servers.start("etcd"))
        cls.server.add_user("app", "right-s3cret", "readwrite", "/")
        cls.server.require_passwords()

    def setUp(self):
        self.prefix = f"/{self._testMethodName}"
        self.url = self.server.url(self._testMethodName)
        self.credentials = self.server.folder / "credentials"
        self.use_password("right-s3cret")

    def use_password(self, password):
        entry = f"[etcd://{self.server.address()}]\nusername = app\npassword = {password}\n"
        self.credentials.write_text(entry)

    def line(self, *words):
        return [servers.command(), "--store", self.url, "--credentials", self.credentials, *words]

    def metastore(self, *words, stdin=b""):
        done = subprocess.run(
            self.line(*words), input=stdin, capture_output=True, timeout=120, check=False
        )
        self.assertEqual(done.returncode, 0, done.stderr)
        return done.stdout

    def stored(self, key):
        return json.loads(self.server.etcdctl("get", key, "-w", "json"))["kvs"][0]

    def test_etcdctl_reads_our_records_under_their_paths_and_finds_no_parents(self):
        self.metastore("put", "/a/b/c", "-", stdin=EVERY_BYTE)

        key = f"{self.prefix}/a/b/c"
        self.assertEqual(self.server.etcdctl("get", key, "--print-value-only"), EVERY_BYTE + b"\n")
        keys = self.server.etcdctl("get", f"{self.prefix}/", "--prefix", "--keys-only")
        self.assertEqual(keys.decode().split(), [f"{self.prefix}/.metastore/identity", key])

    def test_we_read_and_list_what_etcdctl_wrote_in_pulsars_layout(self):
        self.url = f"etcd:http://{self.server.address()}"
        self.server.etcdctl("put", "/ledgers/00/L1", stdin=EVERY_BYTE)
        self.server.etcdctl("put", "/ledgers/LAYOUT", "2")

        self.assertEqual(self.metastore("get", "/ledgers/00/L1"), EVERY_BYTE)
        self.assertEqual(self.metastore("ls", "/ledgers").split(), [b"00", b"LAYOUT"])

    def test_our_version_is_etcds_revision(self):
        key = f"{self.prefix}/a"
        self.server.etcdctl("put", key, "theirs")
        self.metastore("put", "/a", "ours", "--if-version", str(self.stored(key)["mod_revision"]))
        self.assertEqual(self.server.etcdctl("get", key, "--print-value-only"), b"ours\n")

    def test_a_key_with_a_lease_is_someone_elses_ephemeral_record(self):
        lease = self.server.etcdctl("lease", "grant", 600).split()[1].decode()
        self.server.etcdctl("put", f"{self.prefix}/broker", "up", f"--lease={lease}")

        stat = json.loads(self.metastore("--json", "stat", "/broker"))
        self.assertTrue(stat["ephemeral"])
        self.assertFalse(stat["created_by_self"])

    def test_we_hear_of_etcdctls_changes(self):
        with subprocess.Popen(self.line("--json", "watch", "/a"), stdout=subprocess.PIPE) as watch:
            try:
                self.assertEqual(json.loads(watch.stdout.readline())["event"], "ready")
                self.server.etcdctl("put", f"{self.prefix}/a/b", "v")
                heard = json.loads(watch.stdout.readline())
            finally:
                watch.terminate()
        self.assertEqual((heard["event"], heard["path"]), ("created", "/a/b"))

    def test_a_wrong_password_is_refused_and_never_printed(self):
        self.use_password("wrong-s3cret")
        done = subprocess.run(self.line("ls", "/"), capture_output=True, timeout=120, check=False)

        self.assertEqual(done.returncode, 1)
        self.assertIn(b"refused the username or password", done.stderr)
        self.assertNotIn(b"s3cret", done.stdout + done.stderr)
