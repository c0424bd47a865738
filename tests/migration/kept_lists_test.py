"""A move between two ZooKeepers keeps access lists."""

import json

from kazoo.security import OPEN_ACL_UNSAFE, make_acl

from tests.cli.harness import wait_for
from tests.migration.backup_case import (
    OTHER,
    OWNER,
    READABLE,
    ZooKeeperCase,
    lines,
    made_up,
    root_of,
)


class KeptListsTest(ZooKeeperCase):
    def move(self, login, verb="start", *words, code=0):
        return self.json(*login, "migrate", verb, "--to", self.target, *words, code=code)

    def fill(self):
        self.create("/open", b"for all")
        self.create("/users", b"list", OWNER)
        self.create("/users/a", b"secret", OWNER)
        self.create("/users/a/deep", None, READABLE)
        self.create("/users/open", b"below a closed parent")
        self.admin.set(root_of(self.url), b"the root's own")

    def test_the_owner_moves_its_records_through_a_rehearsal(self):
        self.fill()
        self.admin.set_acls(root_of(self.url), READABLE)
        self.move(self.login("owner"), "start", "--rehearse")
        self.assert_untouched()
        self.move(self.login("owner"))
        self.assertEqual(self.tree(self.target), self.tree(self.url))

    def test_parents_and_children_keep_their_own_lists_in_a_large_store(self):
        records = []
        for i in range(1500):
            parent = {"path": f"/{i:04}", "value": "p", "acl": [f"ip:10.0.{i // 256}.{i % 256}:r"]}
            records += [parent, {"path": f"/{i:04}/open", "value": "c"}]
        self.call(*self.login("super"), "restore", stdin=made_up(*records, acls=True))
        self.move(self.login("super"))
        moved = lines(self.dump("--store", self.target, *self.login("super")))[2:-1]
        for record in moved:
            record.pop("next_sequence", None)
        self.assertTrue(moved == records)

    def test_lists_that_shut_the_coordinator_out_take_the_super_user(self):
        self.fill()
        self.create("/others", b"1", [*OTHER, make_acl("world", "anyone", read=True)])
        self.create("/frozen", b"2", [make_acl("world", "anyone", read=True)])
        self.create("/frozen/child", b"3")
        plan = self.move(self.login("owner"), "plan", code=4)
        self.assertEqual([each.split(":")[0] for each in plan["obstacles"]], ["/frozen", "/others"])
        self.move(self.login("super"))
        self.assertEqual(self.tree(self.target), self.tree(self.url))

    def test_a_root_that_someone_else_has_protected_is_left_alone(self):
        self.fill()
        self.admin.set_acls(root_of(self.url), READABLE)
        self.admin.create(root_of(self.target), acl=OWNER)
        self.assertIn(
            "another access list", self.move(self.login("owner"), "plan", code=4)["obstacles"][0]
        )
        self.move(self.login("owner"), "start", "--exclude", "/")
        self.assertEqual(self.tree(self.target)["/"][1], OWNER)

    def test_a_running_service_goes_on_with_its_own_login(self):
        service = self.start(*self.login("owner"), "--json", "shell")
        for line in ("put /app/a 1", "put /app/held 1 --ephemeral"):
            service.send(line)
            self.assertNotIn("error", service.reply())
        self.move(self.login("super"))
        service.send("put /app/a 2")
        self.assertNotIn("error", service.reply())
        moved = self.tree(self.target)
        self.assertEqual((moved["/app/a"], moved["/app/held"]), ((b"2", OWNER), (b"1", OWNER)))

    def test_a_client_without_its_login_for_the_target_blocks_the_move(self):
        login = self.login("owner")
        file = self.folder / "owner"
        stranger = f"[{self.target}]\nusername = stranger\npassword = secret\n"
        file.write_text(file.read_text() + stranger)
        service = self.start(*login, "--json", "shell")
        service.send("put /app/a 1")
        service.reply()
        plan = self.move(self.login("super"), "plan", code=4)
        self.assertIn("cannot use the target", plan["blockers"][0])

    def service(self, for_target):
        """A client that is the owner in the source, and has other credentials for the target."""
        file = self.folder / "service"
        owner = "username = owner\npassword = secret\n"
        file.write_text(f"[{self.url}]\n{owner}[{self.target}]\n{for_target}")
        service = self.start("--credentials", str(file), "--json", "shell")
        service.send("put /app/a 1")
        self.assertNotIn("error", service.reply())
        return service

    def check_ephemeral_copies(self, count):
        service = self.service("username = owner\npassword = secret\nacl = world:anyone:cdrwa\n")
        for i in range(count):
            service.send(f"put /app/held-{i} secret --ephemeral")
            self.assertNotIn("error", service.reply())
        self.move(self.login("super"))
        for i in range(count):
            acl, stat = self.admin.get_acls(f"{root_of(self.target)}/app/held-{i}")
            self.assertEqual((acl, stat.aversion), (OWNER, 0))

    def test_an_ephemeral_copy_is_created_with_its_list(self):
        self.check_ephemeral_copies(1)

    def test_an_early_copy_is_created_with_its_list(self):
        self.check_ephemeral_copies(70)

    def test_a_missing_login_blocks_the_move_though_the_librarys_records_are_open(self):
        self.admin.ensure_path(root_of(self.url) + "/.metastore/members")
        for entry in ("", "username = owner\npassword = another\n"):
            service = self.service(entry)
            plan = self.move(self.login("super"), "plan", code=4)
            self.assertIn("lacks a login", plan["blockers"][0])
            service.process.stdin.close()
            service.wait()

    def test_parents_are_created_with_their_lists(self):
        paths = [f"/{i}" + "/child" * depth for i in range(20) for depth in range(4)]
        for path in paths:
            self.create(path, b"secret", READABLE)
        self.admin.delete(self.admin.create(root_of(self.url) + "/0/n-", sequence=True))
        self.move(self.login("owner"))
        for path in paths:
            acl, stat = self.admin.get_acls(root_of(self.target) + path)
            self.assertEqual((acl, stat.aversion, stat.version), (READABLE, 0, 0), path)
        drawn = self.admin.create(root_of(self.target) + "/0/n-", sequence=True)
        self.assertGreaterEqual(int(drawn[-10:]), 2)

    def flag(self):
        path = root_of(self.url) + "/.metastore/migration"
        return json.loads(self.admin.get(path)[0]) if self.admin.exists(path) else {}

    def answer(self, *fields):
        """Plays a client by its member record, with these answers to the present attempt."""
        attempt = self.flag()["attempt"]
        answers = {"probe": {"attempt": attempt}, "logins": {"attempt": attempt}}
        answers["acknowledged"] = attempt
        self.admin.set(self.member, json.dumps({key: answers[key] for key in fields}).encode())

    def start_with_played_client(self, *words):
        self.member = f"{root_of(self.url)}/.metastore/members/{self.admin.client_id[0]:016x}"
        self.admin.create(self.member, b"{}", ephemeral=True, makepath=True)
        move = self.start(*self.login("super"), "migrate", "start", "--to", self.target, *words)
        wait_for(lambda: "attempt" in self.flag())
        return move

    def hold_in_pause(self, *words):
        move = self.start_with_played_client(*words)
        self.answer("probe", "logins")
        wait_for(lambda: self.flag()["phase"] == "PREPARATION")
        return move

    def test_a_client_that_does_not_compare_its_logins_blocks_the_move(self):
        self.fill()
        move = self.start_with_played_client("--max-pause", "2s")
        self.answer("probe", "acknowledged")
        self.assertEqual(move.wait(), 4)
        self.assertIn("its logins", self.flag()["reason"])
        self.assert_untouched()

    def test_an_ephemeral_copy_with_another_list_fails_the_move(self):
        self.admin.create(root_of(self.url) + "/held", b"1", OWNER, ephemeral=True, makepath=True)
        move = self.hold_in_pause()
        self.admin.create(root_of(self.target) + "/held", b"1", ephemeral=True)
        self.answer("probe", "logins", "acknowledged")
        self.assertEqual(move.wait(), 4)
        self.assertIn("another access list", self.flag()["reason"])

    def close_in_pause(self, path):
        move = self.hold_in_pause("--json")
        self.admin.set_acls(root_of(self.url) + path, OWNER)
        self.answer("probe", "logins", "acknowledged")
        self.assertEqual((move.reply()["left_behind"], move.wait()), ([path], 6))

    def test_a_list_that_is_changed_after_its_record_was_copied_is_named(self):
        self.fill()
        self.close_in_pause("/open")
        found = self.move(self.login("super"), "verify", code=4)["differences"]
        self.assertEqual(found, ["/open: the access lists differ"])

    def test_so_is_the_first_list_of_an_open_store(self):
        self.create("/a", b"secret")
        self.close_in_pause("/a")

    def test_verify_compares_the_lists_of_a_restored_copy(self):
        self.fill()
        self.restore(self.dump(*self.login("super")))
        self.move(self.login("owner"), "verify")
        self.admin.set_acls(root_of(self.target) + "/users/a", OPEN_ACL_UNSAFE)
        found = self.move(self.login("owner"), "verify", code=4)["differences"]
        self.assertEqual(found, ["/users/a: the access lists differ"])

    def test_verify_passes_over_lists_that_the_move_was_told_to_drop(self):
        self.fill()
        self.move(self.login("super"), "start", "--drop-acls")
        self.move(self.login("super"), "verify")

    def test_verify_passes_over_the_lists_of_a_sealed_store(self):
        self.fill()
        self.move(self.login("super"))
        self.call(*self.login("super"), "migrate", "seal")
        self.move(self.login("super"), "verify")

    def test_a_secret_is_blanked_before_its_copy_is_opened(self):
        self.create("/a", b"secret", OWNER)
        move = self.hold_in_pause()
        self.admin.delete(root_of(self.url) + "/a")
        self.create("/a", b"public")
        self.answer("probe", "logins", "acknowledged")
        self.assertEqual(move.wait(), 0)
        self.assertEqual(self.tree(self.target)["/a"], (b"public", OPEN_ACL_UNSAFE))
        # One write took the secret out, and another brought the new value.
        self.assertEqual(self.admin.exists(root_of(self.target) + "/a").version, 2)
