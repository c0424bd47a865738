"""A move between two ZooKeepers keeps access lists."""

from kazoo.security import make_acl

from tests.migration.backup_test import (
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
