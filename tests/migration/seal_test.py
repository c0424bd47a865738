"""`migrate seal` on real ZooKeepers, with kazoo as the outsider."""

import contextlib
import json
import subprocess
import threading
from unittest import mock

from kazoo.client import KazooClient
from kazoo.exceptions import NoAuthError
from kazoo.security import OPEN_ACL_UNSAFE, make_acl

from tests import harness as servers
from tests.cli.harness import PATIENCE, CommandTest, wait_for
from tests.harness import zookeeper_relay
from tests.migration.backup_case import OTHER, OWNER, READABLE, SET_ACL, ZooKeeperCase, root_of
from tests.migration.released_test import released_command

KEY = "/.metastore/seal"
CLAIM = "/.metastore/sealing"
MEMBERS = "/.metastore/members"
PULSAR = "/pulsar/migration-coordinator"
CREATE, DELETE, MULTI, CREATE2 = 1, 2, 14, 15


class SealCase(ZooKeeperCase):
    def setUp(self):
        super().setUp()
        self.root = root_of(self.url)

    def outsider(self, user=None):
        login = [("digest", f"{user}:secret")] if user else []
        client = KazooClient(self.server.address(), PATIENCE, auth_data=login)
        client.start(PATIENCE)
        self.addCleanup(client.close)
        self.addCleanup(client.stop)
        return client

    def move(self, *words):
        self.call("migrate", "start", "--to", self.target, *words)

    def fill_and_move(self):
        self.call("shell", stdin=b"put /a 1\nput /a/b/c 2\nput /d 3\n")
        self.move()

    def seal(self, *words, code=0):
        return self.json("migrate", "seal", *words, code=code)

    def sealed(self, *login):
        return self.json(*login, "migrate", "status")["sealed"]

    def lists(self):
        """The list of each persistent node, the library's own included."""
        found, level = {}, [""]
        while level:
            asked = [
                (path, self.admin.get_acls_async(node), self.admin.get_children_async(node))
                for path in level
                if path != "/zookeeper" and not path.startswith((KEY + "/", CLAIM))
                for node in [self.root + path or "/"]
            ]
            level = []
            for path, acl, children in asked:
                found[path or "/"] = acl.get()[0]
                if path != MEMBERS:
                    level += [f"{path}/{name}" for name in children.get()]
        return found

    def assert_closed(self, client, paths):
        for path in paths:
            node = (self.root + path).rstrip("/") or "/"
            with self.subTest(path=path):
                self.assertRaises(NoAuthError, client.set, node, b"x")
                self.assertRaises(NoAuthError, client.set_acls, node, OPEN_ACL_UNSAFE)
                changes = [("set_data", node, b"x")]
                if path != MEMBERS:
                    self.assertRaises(NoAuthError, client.create, f"{node}/new")
                    changes.append(("create", f"{node}/new"))
                if path != "/":
                    self.assertRaises(NoAuthError, client.delete, node)
                    changes.append(("delete", node))
                for name, *arguments in changes:
                    transaction = client.transaction()
                    getattr(transaction, name)(*arguments)
                    self.assertIsInstance(transaction.commit()[0], NoAuthError)

    def relayed(self, admit):
        """The store's URL by way of a relay, which asks `admit` about each change of a seal."""

        def pump(link, source, sink):
            with contextlib.suppress(OSError):
                while True:
                    frame = zookeeper_relay.receive_frame(source)
                    kind = int.from_bytes(frame[8:12]) if source is link.client else 0
                    writes = kind in (CREATE, DELETE, MULTI, CREATE2)
                    changes = kind == SET_ACL or (writes and KEY.encode() in frame)
                    if not changes or admit(frame):
                        sink.sendall(frame)
            link.cut()

        self.enterContext(mock.patch.object(zookeeper_relay._Link, "pump", pump))
        self.addCleanup(self.server.stop_relay)
        return f"zk://{self.server.relay().address}{self.root}"


class OpenStoreTest(SealCase):
    def test_kazoo_can_change_nothing_until_the_seal_is_undone(self):
        self.fill_and_move()
        kazoo = self.outsider()
        kazoo.create(self.root + "/late", b"1", ephemeral=True)
        kazoo.create(self.root + "/" + "n" * 5000, b"no valid path")
        kazoo.create(self.root + "/frozen", acl=[make_acl("world", "anyone", read=True)])
        before = self.lists()
        self.assertEqual(self.seal()["records"], len(before) - 1)
        self.assertTrue(self.sealed())
        self.assert_closed(kazoo, self.lists())
        self.assertEqual(kazoo.get(self.root + "/a")[0], b"1")
        self.assertEqual(self.seal()["records"], 0)

        self.assertEqual(self.seal("--undo")["records"], len(before) - 1)
        self.assertEqual(self.lists(), before)
        self.assertFalse(self.sealed())
        self.assertEqual(self.seal("--undo")["records"], 0)

    def test_the_url_still_forwards_and_the_tools_still_work(self):
        self.fill_and_move()
        self.seal()
        self.call("migrate", "verify", "--to", self.target)
        self.call("migrate", "retire")
        self.assertEqual(self.json("doctor")["findings"], [])
        self.assertIn(b'"/a/b/c"', self.dump())
        self.call("put", "/a", "new")
        self.call("lock", "/l", "--", "true")
        self.assertEqual(self.text("get", "/a"), "new")
        self.assertEqual(self.text(*self.login("owner"), "put", "/b", "2"), "")
        self.assertEqual(self.admin.get(root_of(self.target) + "/a")[0], b"new")
        again = self.error(4, "migrate", "start", "--to", self.server.new_url())
        self.assertIn("already moved", again)
        outer = ["--store", f"zk://{self.server.address()}"]
        self.assertIn(self.target, self.error(1, *outer, "put", self.root + "/a", "x"))
        self.assertEqual(self.text(*outer, "get", self.root + "/a"), "1")
        self.call(*outer, "put", self.root + "-beside", "x")

    def test_the_url_still_forwards_the_first_release(self):
        self.fill_and_move()
        self.seal()
        old = [released_command(), "--store", self.url]
        for words in ("migrate retire", "put /a old", "lock /l -- true", "migrate status"):
            done = subprocess.run([*old, *words.split()], capture_output=True, timeout=PATIENCE)
            self.assertEqual(done.returncode, 0, (words, done.stderr))
        self.assertEqual(self.admin.get(root_of(self.target) + "/a")[0], b"old")

    def test_a_store_in_service_is_refused(self):
        self.call("put", "/a", "1")
        before = self.lists()
        self.assertIn("in service", self.error(4, "migrate", "seal"))
        self.assertEqual(self.lists(), before)
        self.move()
        for state, epoch, cause in (("proposed", 0, "move back"), ("active", 2, "again")):
            marker = json.dumps({"format": 1, "state": state, "epoch": epoch}).encode()
            self.admin.ensure_path(self.root + "/.metastore/marker")
            self.admin.set(self.root + "/.metastore/marker", marker)
            self.assertIn(cause, self.error(4, "migrate", "seal"))
        self.assertFalse(self.sealed())

    def test_a_store_is_refused_while_its_coordinator_checks_it(self):
        self.fill_and_move()
        self.admin.create(self.root + "/.metastore/coordinator", b"{}", ephemeral=True)
        self.assertIn("still at work", self.error(4, "migrate", "seal"))
        self.assertFalse(self.sealed())

    def test_a_store_that_has_moved_into_the_old_one_stays_open(self):
        self.fill_and_move()
        self.call("--store", self.target, "migrate", "start", "--to", self.url + "/back")
        self.assertIn("/back", self.seal()["notes"][0])
        self.call("put", "/a", "live")
        self.assertEqual(self.admin.get(self.root + "/back/a")[0], b"live")
        self.assert_closed(self.outsider(), ["/", "/a"])

    def test_a_large_store_is_saved_in_small_pages(self):
        self.fill_and_move()
        for batch in range(10):
            transaction = self.admin.transaction()
            for number in range(400):
                transaction.create(f"{self.root}/d/{batch}-{number:0>300}")
            transaction.commit()
        before = self.lists()
        self.assertEqual(self.seal()["records"], len(before))
        pages = self.admin.get_children(self.root + KEY)
        sizes = [self.admin.exists(f"{self.root}{KEY}/{name}").dataLength for name in pages]
        self.assertLess(max(sizes), 210_000)
        self.assertNotIn(OPEN_ACL_UNSAFE, self.lists().values())
        self.seal("--undo")
        self.assertTrue(self.lists() == before)

    def test_pulsars_brokers_can_still_register_and_the_bridge_is_refused(self):
        coordinator = self.root + PULSAR
        self.admin.ensure_path(coordinator + "/participants")
        self.fill_and_move()
        self.admin.create(self.root + "/.metastore/bridge", ephemeral=True)
        self.assertIn("bridge", self.error(4, "migrate", "seal"))
        self.admin.delete(self.root + "/.metastore/bridge")
        self.seal()
        self.assertIn("sealed", self.error(4, "migrate", "bridge"))
        broker = self.outsider()
        name = coordinator + "/participants/id-"
        broker.delete(broker.create(name, ephemeral=True, sequence=True))
        # ZooKeeper does this to an empty container.
        self.admin.delete(coordinator + "/participants")
        broker.create(name, ephemeral=True, sequence=True, makepath=True)
        self.assert_closed(broker, [PULSAR + "/migration"])

    def test_no_one_can_plant_pulsars_flag_in_a_store_that_moved_without_it(self):
        self.fill_and_move()
        self.admin.ensure_path(self.root + PULSAR + "/participants")
        self.seal()
        self.assert_closed(self.outsider(), [PULSAR, PULSAR + "/participants"])

    def test_junk_among_the_members_harms_nothing(self):
        self.fill_and_move()
        before = self.lists()
        self.seal()
        kazoo = self.outsider()
        members = self.root + MEMBERS
        kazoo.create(members + "/junk/below", b"\xff", makepath=True)
        kazoo.create(members + "/passing", b"{", ephemeral=True)
        kazoo.create(members + "/hidden", acl=OTHER)
        kazoo.create(members + "/hidden-passing", acl=OTHER, ephemeral=True)
        self.call("put", "/a", "new")
        self.assertEqual(self.admin.get(root_of(self.target) + "/a")[0], b"new")
        self.call("migrate", "retire")
        # The junk does not hide a client that still needs the store.
        stuck = json.dumps({"host": "stuck", "via": [self.url]}).encode()
        kazoo.create(members + "/00000000000000ab", stuck, ephemeral=True)
        self.assertIn("stuck", self.json("migrate", "retire", code=4)["clients"][0])
        self.seal("--undo")
        self.assertEqual(self.lists(), before)

    def test_junk_among_the_members_does_not_stop_later_moves(self):
        self.fill_and_move()
        self.seal()
        kazoo = self.outsider()
        kazoo.create(self.root + MEMBERS + "/junk/below", b"\xff", makepath=True)
        kazoo.create(self.root + MEMBERS + "/passing", b"{", ephemeral=True)
        kazoo.create(self.root + MEMBERS + "/hidden", acl=OTHER)
        self.call("put", "/a", "new")
        self.call("--store", self.target, "migrate", "start", "--to", self.url, "--replace")
        self.assertEqual(self.admin.get(self.root + "/a")[0], b"new")
        self.target = self.server.new_url()
        self.move()
        self.assertEqual(self.admin.get(root_of(self.target) + "/a")[0], b"new")

    def test_the_log_shows_how_far_it_has_come(self):
        self.fill_and_move()
        for words, verb in (([], "sealed"), (["--undo"], "unsealed")):
            done = self.call("-v", "--json", "migrate", "seal", *words)
            records = json.loads(done.stdout)["records"]
            self.assertIn(f" {verb} {records} records so far", done.stderr.decode())


class InterruptedTest(SealCase):
    def test_a_seal_or_undo_that_is_killed_at_any_change_is_finished_or_taken_back(self):
        self.call("put", "/a/b", "1")
        self.move()
        self.admin.set_acls(self.root + "/a", [*OPEN_ACL_UNSAFE, *OTHER])
        self.admin.ensure_path(self.root + "/.metastore/stamps")
        self.admin.set_acls(self.root + "/.metastore/stamps", [*OWNER, *OPEN_ACL_UNSAFE])
        before = self.lists()
        left = [0]

        def admit(_frame):
            left[0] -= 1
            return left[0] >= 0

        relayed = ["--store", self.relayed(admit), "migrate", "seal"]

        def killed_after(changes, *words):
            left[0] = changes
            run = self.start(*relayed, *words)
            wait_for(lambda: left[0] < 0 or run.process.poll() is not None)
            run.process.kill()
            # As the end of its session would, which the last story of this class waits for.
            self.admin.delete(self.root + CLAIM, recursive=True)
            return run.wait() != 0

        def assert_sealed():
            found = self.lists()
            for path in before:
                rights = {entry.perms for entry in found[path] if entry.id.scheme == "world"}
                self.assertEqual(rights, {5 if path == MEMBERS else 1}, path)

        for words in ([], ["--undo"]):
            for changes in range(100):
                if words:
                    self.seal()
                killed = killed_after(changes, *words)
                if changes % 2 == 0:
                    self.seal()
                    assert_sealed()
                self.seal("--undo")
                self.assertEqual(self.lists(), before, (words, changes))
                if not killed:
                    break
            self.assertIn(changes, range(len(before) + 4, 99))

    def hold_at(self, path, *words):
        """Starts a seal, and holds it before it changes the list of `path`."""
        held, go_on = threading.Event(), threading.Event()
        self.addCleanup(go_on.set)
        name = (self.root + path).encode()

        def admit(frame):
            if frame[12:].startswith(len(name).to_bytes(4) + name):
                held.set()
                go_on.wait(PATIENCE)
            return True

        run = self.start("--store", self.relayed(admit), "migrate", "seal", *words)
        self.assertTrue(held.wait(PATIENCE))
        return run, go_on

    def test_records_that_appear_meanwhile_are_sealed_too(self):
        self.fill_and_move()
        run, go_on = self.hold_at("/a/b/c")
        kazoo = self.outsider()
        kazoo.create(self.root + "/a/b/c/late/later", makepath=True)
        go_on.set()
        self.assertEqual(run.wait(), 0)
        self.assert_closed(kazoo, ["/a/b/c/late", "/a/b/c/late/later"])

    def test_a_seal_that_a_move_back_overtakes_changes_no_list(self):
        self.fill_and_move()
        held, go_on, changed = threading.Event(), threading.Event(), []
        self.addCleanup(go_on.set)

        def admit(frame):
            if int.from_bytes(frame[8:12]) == SET_ACL and CLAIM.encode() not in frame:
                changed.append(frame)
            held.set()
            go_on.wait(PATIENCE)
            return True

        run = self.start("--store", self.relayed(admit), "migrate", "seal")
        self.assertTrue(held.wait(PATIENCE))
        self.call("--store", self.target, "migrate", "start", "--to", self.url, "--replace")
        go_on.set()
        self.assertEqual(run.wait(), 4)
        self.assertEqual(changed, [])
        self.assertFalse(self.sealed())

    def test_seals_at_once_save_the_lists_once(self):
        self.fill_and_move()
        before = self.lists()
        runs = [self.start("--json", "migrate", "seal") for _ in range(4)]
        self.assertEqual(sum(run.reply()["records"] for run in runs), len(before))
        self.assertEqual([run.wait() for run in runs], [0] * 4)
        self.seal("--undo")
        self.assertEqual(self.lists(), before)

    def test_the_next_run_waits_for_a_dead_one_and_keeps_what_changed_between(self):
        self.fill_and_move()
        run, _ = self.hold_at("/a/b/c", "--session-timeout", "3s")
        run.process.kill()
        self.admin.set_acls(self.root + "/a/b/c", [*OTHER, *OPEN_ACL_UNSAFE])
        self.seal()
        self.seal("--undo")
        self.assertEqual(self.lists()["/a/b/c"], [*OTHER, *OPEN_ACL_UNSAFE])


class LoginsTest(SealCase):
    def protect_and_move(self):
        self.call(*self.login("owner"), "put", "/app/secret", "1")
        self.create("/public", b"2", READABLE)
        self.move(*self.login("super"))

    def test_the_operators_own_login_cannot_write_and_no_one_reads_more(self):
        self.protect_and_move()
        before = self.lists()
        self.seal(*self.login("owner"))
        self.assert_closed(self.outsider("owner"), self.lists())
        self.call(*self.login("owner"), "put", "/app/secret", "forwarded")
        self.assertEqual(self.admin.get(root_of(self.target) + "/app/secret")[0], b"forwarded")

        stranger = self.outsider("stranger")
        pages = [f"{KEY}/{name}" for name in self.admin.get_children(self.root + KEY)]
        for path in ("/app/secret", "/.metastore/migration", KEY, *pages):
            self.assertRaises(NoAuthError, stranger.get, self.root + path)
        digest = OWNER[0].id.id.split(":")[1].encode()
        owner = self.outsider("owner")
        with_hashes = [page for page in pages if digest in self.admin.get(self.root + page)[0]]
        self.assertTrue(with_hashes)
        for page in with_hashes:
            self.assertRaises(NoAuthError, owner.get, self.root + page)

        self.seal("--undo", *self.login("super"))
        self.assertEqual(self.lists(), before)

    def test_records_that_the_operator_may_not_administer_are_named(self):
        self.fill_and_move()
        self.create("/hidden", b"1", OTHER)
        self.create("/shown", b"2", [*OTHER, make_acl("world", "anyone", read=True, write=True)])
        before = self.lists()

        def failed(*login):
            return {each.split(":")[0] for each in self.seal(*login, code=4)["failures"]}

        self.assertEqual(failed(), {"/hidden", "/shown"})
        self.assert_closed(self.outsider(), ["/a", "/"])
        # Anyone can read the key of this seal, so it must not open these two.
        self.assertEqual(failed(*self.login("super")), {"/hidden", "/shown"})
        self.seal("--undo")
        self.seal(*self.login("super"))
        self.assert_closed(self.outsider("other"), ["/hidden", "/shown"])
        self.assertTrue(self.sealed())
        self.assertIn("another login", self.error(1, "migrate", "seal", "--undo"))
        self.seal("--undo", *self.login("super"))
        self.assertEqual(self.lists(), before)

    def test_a_record_that_admits_an_address_is_sealed_under_any_password(self):
        self.fill_and_move()
        self.create("/local", b"1", [make_acl("ip", "127.0.0.0/8", all=True)])
        before = self.lists()
        self.assertIn("any username and password", self.seal(code=4)["failures"][0])
        self.seal("--undo")
        self.seal(*self.login("anybody"))
        self.assert_closed(self.outsider("anybody"), ["/local"])
        self.seal("--undo", *self.login("anybody"))
        self.assertEqual(self.lists(), before)


class WholeServerTest(SealCase):
    def test_excluded_subtrees_and_the_servers_own_keep_working(self):
        self.url, self.root = f"zk://{self.server.address()}", ""
        self.target = self.enterContext(servers.start("serve")).new_url()
        self.call("put", "/app/a", "1")
        kafka = self.outsider()
        kafka.create("/kafka/brokers/1", ephemeral=True, makepath=True)
        kafka.create("/controller", ephemeral=True)
        self.move("--exclude", "/kafka", "--exclude", "/controller")
        before, system = self.lists(), self.admin.get_acls("/zookeeper")

        self.assertIn("/controller", self.seal(code=4)["failures"][0])
        kafka.delete("/controller")
        kafka.create("/controller", ephemeral=True)
        kafka.delete("/controller")
        del before["/controller"]
        self.assertEqual(self.seal()["excluded"], ["/controller", "/kafka"])
        self.assert_closed(kafka, ["/", "/app", "/app/a", "/.metastore/migration"])
        kafka.set("/kafka", b"1")
        kafka.delete(kafka.create("/kafka/brokers/2"))
        self.assertEqual(self.admin.get_acls("/zookeeper"), system)
        self.call("put", "/app/a", "2")
        self.seal("--undo")
        self.assertEqual(self.lists(), before)


class OtherServersTest(CommandTest):
    def test_a_store_without_access_lists_says_what_to_do_instead(self):
        self.call("migrate", "start", "--to", self.server.new_url())
        self.assertIn("stop the outsiders", self.error(1, "migrate", "seal"))
        self.assertEqual(self.json("migrate", "seal", "--undo")["records"], 0)

    def test_a_server_that_ignores_lists_is_refused(self):
        lax = self.enterContext(servers.start("zookeeper", skipACL="yes"))
        self.url = lax.new_url()
        self.call("migrate", "start", "--to", self.server.new_url())
        file = self.folder / "credentials"
        file.write_text(f"[{self.url}]\nusername = app\npassword = secret\n")
        for login in ([], ["--credentials", str(file)]):
            self.assertIn("skipACL", self.error(1, *login, "migrate", "seal"))
            self.assertFalse(self.json("migrate", "status")["sealed"])

    def check_secured(self, **settings):
        secured = self.enterContext(servers.start("zookeeper_secured", **settings))
        if secured.kdc:
            self.enterContext(
                mock.patch.dict("os.environ", KRB5_CONFIG=secured.kdc.configuration())
            )
        self.url = secured.url("app")
        login = ["--credentials", secured.credentials()]
        self.call(*login, "put", "/a", "1")
        self.call(*login, "migrate", "start", "--to", self.server.new_url(), "--drop-acls")
        # A root that no one has opened, so the client must create its member record there.
        inner = [*login, "--store", self.url + "/a", "put", "/x", "1"]
        sealed = self.json(*login, "migrate", "seal")["records"]
        self.assertGreater(sealed, 5)
        self.assertIn("cannot register", self.error(1, *inner))
        self.call(*login, "put", "/a", "2")
        self.assertEqual(self.json(*login, "migrate", "seal", "--undo")["records"], sealed)
        self.assertIn("has moved", self.error(1, *inner))

    def test_under_kerberos_and_mutual_tls(self):
        self.check_secured(tls="mutual", sasl="gssapi")

    def test_under_a_certificate_alone(self):
        self.check_secured(tls="mutual")

    def test_under_a_sasl_password(self):
        self.check_secured(sasl="digest-md5")
