"""Each store is filled by its own client, dumped, restored, and read by that client again."""

import base64
import bz2
import gzip
import importlib.util
import json
import lzma
import threading
import unittest

from kazoo.security import ACL, OPEN_ACL_UNSAFE, Id, make_acl, make_digest_acl

from tests import harness as servers
from tests.cli.harness import PATIENCE, CommandTest, wait_for
from tests.migration.backup_case import (
    GET_ACL,
    OTHER,
    OWNER,
    READABLE,
    SET_ACL,
    BackupCase,
    ZooKeeperCase,
    lines,
    made_up,
    root_of,
)

ZOOKEEPER_REQUEST = 1_048_575


class AccessListTest(ZooKeeperCase):
    def fill(self):
        self.create("/open", b"for all")
        self.create("/users", b"list", OWNER)
        self.create("/users/a", b"secret", OWNER)
        self.create("/users/a/deep", None, OTHER)
        self.create("/users/open", b"below a closed parent")
        self.create("/users/n-0000000007", b"", READABLE)
        self.create("/frozen", b"no one may write", [make_acl("world", "anyone", read=True)])
        self.create("/frozen/child", b"x", [make_acl("ip", "10.0.0.0/8", read=True, write=True)])
        self.create("/nobody", b"x", [ACL(0, Id("world", "anyone"))])
        self.admin.create(root_of(self.url) + "/users/gone-", sequence=True)
        self.admin.delete(root_of(self.url) + "/users/gone-0000000003")
        self.admin.set(root_of(self.url), b"the root's own")
        self.admin.set_acls(root_of(self.url), READABLE)
        return self.dump(*self.login("super"))

    def test_every_list_comes_back_whoever_restores(self):
        dump = self.fill()
        for login in [(), self.login("owner"), self.login("stranger"), self.login("super")]:
            self.target = self.server.new_url()
            self.restore(dump, *login)
            self.assertEqual(self.tree(self.target), self.tree(self.url), login)
            drawn = self.admin.create(root_of(self.target) + "/users/n-", sequence=True)
            self.assertTrue(drawn.endswith("0000000004"), drawn)

    def test_the_lists_of_a_large_store_stay_with_their_records(self):
        records = [{"path": f"/{i:04}", "value": ""} for i in range(4500)]
        for i in range(0, 4500, 7):
            records[i]["acl"] = [f"ip:10.0.{i // 256}.{i % 256}:r"]
        self.restore(made_up(*records, acls=True), *self.login("super"))
        dump = self.dump("--store", self.target, *self.login("super"))
        self.assertTrue(lines(dump)[2:-1] == records)

    def test_the_service_can_use_what_an_operator_has_restored(self):
        for name in "acd":
            self.call(*self.login("owner"), "put", f"/users/{name}", "secret")
        self.restore(self.dump(*self.login("owner")), *self.login("ops"))
        self.call(*self.login("owner"), "--store", self.target, "put", "/users/b", "1")
        for own in ("/.metastore", "/.metastore/stamps", "/.metastore/marker"):
            self.assertEqual(self.admin.get_acls(root_of(self.target) + own)[0], OWNER)

    def test_open_records_stay_open_beside_protected_ones(self):
        self.create("/open", b"1")
        self.create("/closed", b"2", OWNER)
        self.restore(self.dump(*self.login("owner")), *self.login("owner"))
        self.call("--store", self.target, "put", "/open", "3")

    def test_a_secret_is_created_with_its_list(self):
        self.create("/a", b"secret", OWNER)
        self.create("/a/b", b"secret", OWNER)
        self.restore(self.dump(*self.login("owner")), *self.login("owner"))
        for path in ("/a", "/a/b"):
            acl, stat = self.admin.get_acls(root_of(self.target) + path)
            self.assertEqual((acl, stat.aversion, stat.version), (OWNER, 0, 0))

    def transactions(self):
        files = sorted(self.server.node_folder().glob("version-2/log.*"))
        return b"".join(file.read_bytes() for file in files)

    def test_an_open_record_is_closed_before_it_gets_the_secret(self):
        keeper = [make_digest_acl("keeper", "secret", all=True)]
        self.create("/a", b"the new secret", keeper)
        self.create("/a", b"public", url=self.target)
        dump = self.dump(*self.login("keeper"))
        self.assertIn('"/a" exists', self.refusal(4, dump))
        self.restore(dump, "--overwrite")
        self.assertEqual(self.tree(self.target), self.tree(self.url))
        log = self.transactions()
        log = log[log.rindex(b"public") :]
        self.assertLess(log.index(keeper[0].id.id.encode()), log.index(b"the new secret"))

    def test_a_closed_record_loses_its_secret_before_it_is_opened(self):
        self.create("/a", b"public", [*OPEN_ACL_UNSAFE, make_acl("ip", "10.9.8.7", read=True)])
        self.create("/a", b"the old secret", OWNER, url=self.target)
        self.restore(self.dump(), "--overwrite", *self.login("owner"))
        self.assertEqual(self.tree(self.target), self.tree(self.url))
        log = self.transactions()
        log = log[log.rindex(b"the old secret") :]
        emptied = (root_of(self.target) + "/a").encode() + bytes(4)
        self.assertLess(log.index(emptied), log.index(b"10.9.8.7"))

    def test_the_same_value_under_another_list_is_a_conflict(self):
        self.create("/a", b"secret", OWNER)
        self.create("/a", b"secret", url=self.target)
        self.assertIn("another access list", self.refusal(4, self.dump(*self.login("owner"))))

    def test_a_restore_that_failed_is_finished_by_the_same_login(self):
        dump, ops = self.fill(), self.login("ops")
        # It takes no child, and no check foresees that.
        self.create("/frozen", *self.tree(self.url)["/frozen"], url=self.target)
        self.assertIn("/frozen", self.refusal(1, dump, *ops))
        interim = [*OWNER, make_digest_acl("ops", "secret", all=True)]
        self.assertEqual(self.tree(self.target)["/users/a"], (b"secret", interim))

        self.admin.delete(root_of(self.target) + "/frozen")
        self.restore(dump, *ops)
        self.assertEqual(self.tree(self.target), self.tree(self.url))

    def test_a_restore_killed_among_its_final_lists_is_finished_by_the_same_login(self):
        dump, stalled = self.fill(), threading.Event()
        file = self.folder / "dump"
        file.write_bytes(dump)
        closed, wanted = [], self.tree(self.url)

        def admit(path):
            if path in wanted and len(closed) < 5:
                closed.append(path)
            elif path in wanted:
                stalled.set()
            return not stalled.is_set()

        relayed, ops = self.intercepted(self.target, SET_ACL, admit), self.login("ops")
        process = self.spawn("--store", relayed, *ops, "restore", str(file))
        self.assertTrue(stalled.wait(PATIENCE))
        wait_for(lambda: self.tree(self.target)[closed[-1]] == wanted[closed[-1]])
        process.kill()
        process.wait()
        self.assertNotEqual(self.tree(self.target), wanted)

        another = dump.replace(b'"secret"', b'"another"').replace(b'"x"', b'"y"')
        self.assertIn("cannot compare", self.refusal(1, another, *ops, "--overwrite"))
        self.restore(dump, *ops)
        self.assertEqual(self.tree(self.target), wanted)
        self.assertIsNone(self.admin.exists(root_of(self.target) + "/.metastore/restoring"))

    def test_a_closed_record_of_someone_else_never_counts_as_restored(self):
        self.create("/a", b"secret", OWNER)
        self.create("/a", b"another", OWNER, url=self.target)
        dump = self.dump(*self.login("owner"))
        self.assertIn("cannot compare", self.refusal(1, dump, *self.login("ops")))

    def test_a_list_that_may_not_be_replaced_keeps_its_value(self):
        no_admin = [ACL(15, Id("ip", "127.0.0.0/8")), ACL(31, Id("ip", "10.9.8.7"))]
        dump = made_up({"path": "/a", "value": "1"}, {"path": "/z", "value": "new"}, acls=True)
        for acl in (no_admin[:1], no_admin):
            self.target = self.server.new_url()
            self.create("/z", b"old", acl, url=self.target)
            before = self.tree(self.target)
            message = self.refusal(1, dump, "--overwrite", *self.login("ops"))
            self.assertEqual(self.tree(self.target), before)
            self.assertRegex(message, '"/z".*admin right')
        self.admin.set_acls(root_of(self.target) + "/z", [ACL(31, Id("ip", "127.0.0.0/8"))])
        self.restore(dump, "--overwrite", *self.login("ops"))
        self.assertEqual(self.tree(self.target)["/z"], (b"new", OPEN_ACL_UNSAFE))

    def test_a_secret_that_is_replaced_during_the_dump_never_gets_the_new_list(self):
        self.create("/a", b"secret", OWNER)
        node, pending = root_of(self.url) + "/a", {"/a"}

        def replace(path):
            if path in pending:
                pending.clear()
                self.admin.delete(node)
                self.admin.create(node, b"public")
            return True

        relayed = self.intercepted(self.url, GET_ACL, replace)
        dump = self.dump("--store", relayed, *self.login("owner"))
        self.assertEqual(lines(dump)[-2], {"path": "/a", "value": "public"})

    def test_a_record_that_is_written_all_through_the_dump_is_dumped(self):
        self.create("/a", b"secret", OWNER)

        def write(path):
            if path == "/a":
                self.admin.set(root_of(self.url) + path, b"secret")
            return True

        relayed = self.intercepted(self.url, GET_ACL, write)
        self.restore(self.dump("--store", relayed, *self.login("owner")))
        self.assertEqual(self.tree(self.target), self.tree(self.url))

    def test_a_list_that_the_server_refuses_is_named_first(self):
        secret = {"path": "/z", "value": "", "acl": ["no-such-scheme:a:r"]}
        dump = made_up({"path": "/a", "value": ""}, secret, acls=True)
        self.assertRegex(self.refusal(1, dump), '"/z".*no-such-scheme')
        self.assert_untouched()

    def test_what_cannot_be_read_ends_the_dump_unless_it_is_to_go_on(self):
        self.create("/a", b"1")
        self.create("/closed", b"2", OWNER)
        self.create("/closed/below", b"3")
        self.assertRegex(self.error(1, "dump"), '"/closed".*--keep-going')
        self.assertNotIn(b"below", self.dump("--exclude", "/closed/"))
        partial = self.call("dump", "--keep-going", code=4)
        self.assertIn(b'"/closed"', partial.stderr)

        self.create("/surplus", b"4")
        self.target = self.url
        self.restore(partial.stdout, "--prune", *self.login("super"), "--overwrite")
        self.assertEqual(set(self.tree(self.url)), {"/", "/a", "/closed", "/closed/below"})

    def test_a_list_that_is_shown_in_part_is_never_restored_in_part(self):
        self.create("/a", b"1", READABLE)
        self.assertRegex(self.error(1, "dump"), '"/a".*admin right.*pass --drop-acls')
        self.assertNotIn(b"acl", self.dump("--drop-acls"))
        partial = self.dump("--keep-going", code=4)
        self.assertRegex(self.refusal(1, partial), '"/a".*--drop-acls')
        self.assert_untouched()
        self.restore(partial, "--drop-acls")
        self.assertEqual(self.tree(self.target)["/a"], (b"1", OPEN_ACL_UNSAFE))

    def test_another_kind_of_store_takes_secrets_only_on_request(self):
        dump = self.fill()
        self.target = f"rocksdb:{self.folder}/copy"
        self.assertRegex(self.refusal(1, dump), r'"/frozen".*and \d+ more.*--drop-acls')
        self.assertEqual(self.text("--store", self.target, "ls", "/"), "")
        self.restore(dump, "--drop-acls")
        self.assertEqual(self.text("--store", self.target, "get", "/users/a"), "secret")


class ZooKeeperValueTest(ZooKeeperCase):
    def test_an_ephemeral_record_in_the_way_is_named_first(self):
        self.admin.create(root_of(self.target) + "/z", b"1", ephemeral=True, makepath=True)
        for acls in (False, True):
            dump = made_up({"path": "/a", "value": ""}, {"path": "/z", "value": "1"}, acls=acls)
            for words in [(), ("--overwrite",)]:
                self.assertRegex(self.refusal(4, dump, *words), '"/z".*ephemeral')
                self.assertEqual(self.tree(self.target).keys(), {"/", "/z"})

    def test_only_a_dump_that_knows_null_values_replaces_one(self):
        self.create("/a", None, url=self.target)
        for version, value in [(1, None), (2, b"")]:
            self.restore(made_up({"path": "/a", "value": ""}, version=version), "--overwrite")
            self.assertEqual(self.tree(self.target)["/a"][0], value)

    def test_null_values_long_paths_and_the_largest_value_come_back(self):
        self.create("/null", None)
        self.create("/null/child", b"")
        self.create("/" + "long" * 1000, b"")
        self.create("/" + "long" * 1000 + "/" + "longer" * 100, b"x")
        self.create("/large", b"", OWNER)
        longest_root = max(len(root_of(self.url)), len(root_of(self.target)))
        largest = b"\xff" * (ZOOKEEPER_REQUEST - 20 - longest_root - len("/large"))
        self.admin.set(root_of(self.url) + "/large", largest)
        dump = self.dump(*self.login("owner"))
        for _ in range(2):
            self.restore(dump, *self.login("owner"))
            self.assertTrue(self.tree(self.target) == self.tree(self.url))

    def test_a_value_past_the_servers_limit_is_named_first(self):
        dump = made_up({"path": "/a", "value": ""}, {"path": "/z", "value": "x" * 3_000_000})
        self.assertRegex(self.refusal(1, dump), '"/z".*3,000,000.*jute.maxbuffer')
        self.assert_untouched()
        with servers.start("zookeeper", java="-Djute.maxbuffer=4000000") as roomy:
            self.url = self.target = roomy.new_url()
            self.restore(dump)
            self.assertTrue(lines(self.dump())[-2] == lines(dump)[-2])

    def test_a_folder_in_place_of_a_dump_is_named(self):
        self.assertIn("Is a directory", self.refusal(2, b"", str(self.folder)))

    def test_a_file_that_is_not_plain_text_is_refused_by_name(self):
        dump = made_up({"path": "/a", "value": "1"})
        for cause, saved in [
            ("gzip", gzip.compress(dump)),
            ("bzip2", bz2.compress(dump)),
            ("xz", lzma.compress(dump)),
            ("UTF-16", dump.decode().encode("utf-16")),
            ("UTF-16", dump.decode().encode("utf-16-le")),
            ("UTF-16", dump.decode().encode("utf-16-be")),
        ]:
            self.assertIn(cause, self.refusal(2, saved))


class SecuredZooKeeperTest(CommandTest):
    kind = None

    def environment(self):
        return super().environment() | self.kerberos

    def round_trip(self, **settings):
        server = self.enterContext(servers.start("zookeeper_secured", **settings))
        self.kerberos = {"KRB5_CONFIG": server.kdc.configuration()} if server.kdc else {}
        self.url, login = server.new_url(), ("--credentials", server.credentials())
        parent = {"path": "/a", "value": "1", "next_sequence": 1, "acl": ["world:anyone:r"]}
        dump = made_up(parent, {"path": "/a/b", "value": "2"}, acls=True)
        self.call(*login, "restore", stdin=dump)
        self.assertEqual(lines(self.call(*login, "dump").stdout)[-3:], lines(dump)[1:])

    def test_a_kerberos_login_fills_a_record_that_no_one_may_write(self):
        self.round_trip(tls="mutual", sasl="gssapi")

    def test_so_does_a_client_with_only_a_certificate(self):
        self.round_trip(tls="mutual")


class EtcdTest(BackupCase):
    kind = "etcd"

    def put(self, path, value, url=None):
        key = root_of(url or self.url) + path
        self.server.etcdctl("put", "--", key, *([] if value else [""]), stdin=value)

    def keys(self, url):
        root = root_of(url).encode()
        reply = json.loads(self.server.etcdctl("get", "--prefix", "-w", "json", root_of(url)))
        found = {}
        for pair in reply.get("kvs", []):
            key = base64.b64decode(pair["key"]).removeprefix(root)
            if key[:1] in (b"", b"/") and not key.startswith(b"/.metastore/"):
                found[key] = base64.b64decode(pair.get("value", ""))
        return found

    def fill(self):
        odd = ["", "/", "/gw/", "/gw/routes/", "/gw//x", "/gw/../y", "/gw/\U0001f600", "/gw/\udcff"]
        for path in [*odd, "/gw/" + "long" * 1100, "/gw/routes/1", "/gw/no/parents/above"]:
            self.put(path, b"v")
        self.put("/gw/empty/", b"")
        self.put("/large", bytes(1_570_000))

    def test_keys_that_are_no_path_come_back_and_dump_alike(self):
        self.fill()
        dump = self.dump()
        for _ in range(2):
            self.restore(dump)
            self.assertTrue(self.keys(self.target) == self.keys(self.url))
        self.assertTrue(lines(self.dump("--store", self.target))[1:] == lines(dump)[1:])

    def test_a_subtree_is_removed_and_pruned_with_such_keys(self):
        self.put("/gw/routes/1", b"v")
        clean, before = self.dump(), self.keys(self.url)
        self.fill()
        self.target = self.url
        self.restore(clean, "--prune")
        self.assertEqual(self.keys(self.url), before | {b"": b""})
        self.fill()
        self.call("rm", "-r", "/gw")
        self.assertEqual(self.keys(self.url).keys(), {b"", b"/", b"/large"})

    def test_zookeeper_is_told_of_each_key_that_it_cannot_take(self):
        for path in ("/a", "/a/", "/zookeeper/x"):
            self.put(path, b"v")
        dump = self.dump()
        self.target = f"zk://{self.enterContext(servers.start('zookeeper')).address()}"
        self.assertRegex(self.refusal(1, dump), '"/a/".*"/zookeeper/x".*--exclude')
        self.assertEqual(self.text("--store", self.target, "ls", "/"), "")
        self.restore(dump, "--exclude", "/a/", "--exclude", "/zookeeper")
        self.assertEqual(self.text("--store", self.target, "ls", "/"), "a\n")

    def test_a_key_without_a_slash_never_lands_beside_a_prefix(self):
        dump = made_up({"key": "-other/x", "value": "v"}, {"path": "/a", "value": "v"})
        self.assertRegex(self.refusal(1, dump), '"-other/x".*prefix')
        with servers.start("etcd") as whole:
            self.url = self.target = f"etcd://{whole.address()}"
            self.restore(dump)
            self.assertEqual(lines(self.dump())[1:], lines(dump)[1:])

    def test_a_value_past_the_servers_limit_is_named_first(self):
        dump = made_up({"path": "/a", "value": ""}, {"path": "/z", "value": "x" * 1_600_000})
        self.assertRegex(self.refusal(1, dump), '"/z".*max-request-bytes')
        self.assertEqual(self.keys(self.target), {})


class OddKeysTest(CommandTest):
    """Keys that no listing of children leads to, in a RocksDB folder. The subclasses use Oxia."""

    kind: str | None = None
    ODD = ("/t/", "/t//", "/t//b", "/t/../c", "/t/a/", "/t/a//", "/t/d/e//f/", "/t/new\nline")

    def setUp(self):
        super().setUp()
        if not self.kind:
            self.url = f"rocksdb:{self.folder}/store"
        keys = [{"key": key, "value": "v"} for key in (*self.ODD, "/u/", "no-slash")]
        self.call("restore", stdin=made_up(*keys, {"path": "/t-beside", "value": "v"}))

    def keys(self, *words):
        dumped = lines(self.call("dump", *words).stdout)
        return {each.get("key") or each["path"] for each in dumped if each.get("value")}

    def test_a_dump_of_a_subtree_has_them(self):
        self.assertEqual(self.keys("/t"), set(self.ODD))

    def test_they_are_removed_with_their_subtree(self):
        self.call("rm", "-r", "/t")
        self.assertEqual(self.keys(), {"/u/", "no-slash", "/t-beside"})
        self.error(3, "rm", "-r", "/t")
        self.call("rm", "-r", "/")
        self.assertEqual(self.keys(), {"no-slash"})


class OddKeysOnServeTest(OddKeysTest):
    kind = "serve"


class OddKeysOnRealOxiaTest(OddKeysTest):
    kind = "oxia"


class ServeTest(BackupCase):
    """`metastore serve` stands for Oxia. The subclass uses Oxia's own server."""

    kind = None
    oxia_kind = "serve"

    def setUp(self):
        CommandTest.setUp(self)
        if not importlib.util.find_spec("oxia"):
            raise unittest.SkipTest("Oxia's Python client is not installed; .ci/run installs it")
        self.url, self.source = self.namespace(4)

    def namespace(self, shards):
        server = self.enterContext(servers.start(self.oxia_kind, shards=str(shards)))
        url = server.new_url()
        client = importlib.import_module("oxia").Client(server.address(), url.rsplit("/", 1)[1])
        return url, self.enterContext(client)

    def fill(self):
        for key in "abcdefgh":
            self.source.put(f"/t/{key}", key, partition_key="one")
            self.source.put(f"/t/{key}/child", key, partition_key=key)
        self.source.put("/indexed", b"x", secondary_indexes={"team": "red"})
        for name in ("no-slash", "no/slash", "/t/", "/t//b", "/emoji\U0001f600"):
            self.source.put(name, b"odd", partition_key="one")
        self.source.put("/large", bytes(2_000_000), partition_key="one")

    def test_records_come_back_where_their_clients_look(self):
        self.fill()
        dump = self.dump()
        for shards in (4, 1):
            self.target, copy = self.namespace(shards)
            for _ in range(2):
                self.restore(dump)
            for key in "abcdefgh":
                self.assertEqual(copy.get(f"/t/{key}", partition_key="one")[1], key.encode())
                self.assertEqual(copy.get(f"/t/{key}/child", partition_key=key)[1], key.encode())
            self.assertEqual(copy.list("red", "ree", use_index="team"), ["/indexed"])
            restored, dumped = (
                {each.get("path") or each.get("key") for each in lines(text)}
                for text in (self.dump("--store", self.target), dump)
            )
            self.assertEqual(restored - dumped, {"/t"})
            self.assertEqual(dumped - restored, set())

    def test_other_shards_and_other_stores_take_them_only_on_request(self):
        self.fill()
        dump = self.dump()
        self.target, _ = self.namespace(3)
        self.assertIn("as many shards", self.refusal(1, dump))
        self.assertEqual(self.text("--store", self.target, "ls", "/"), "")
        self.restore(dump, "--drop-placement")
        self.target = f"rocksdb:{self.folder}/copy"
        self.assertRegex(self.refusal(1, dump), '"/indexed".*--drop-placement')
        self.restore(dump, "--drop-placement")
        self.assertIn(b'"key":"no/slash"', self.dump("--store", self.target))

    def test_a_key_on_several_shards_is_named(self):
        for key in "abcdefgh":
            self.source.put("/twice", key, partition_key=key)
        self.assertIn('"/twice"', self.error(1, "dump"))
        self.assertIn(b'"/twice"', self.dump("--keep-going", code=4))


class RealOxiaTest(ServeTest):
    oxia_kind = "oxia"
