"""An operator who logs in as someone else than the service does not lock it out."""

from tests import harness as servers
from tests.cli.harness import CommandTest


class LoginCase(CommandTest):
    def login(self, name, *endpoints, acl=""):
        file = self.folder / (name + acl)
        entry = f"username = {name}\npassword = secret\n" + (acl and f"acl = {acl}\n")
        file.write_text("".join(f"[{endpoint}]\n{entry}" for endpoint in endpoints))
        return "--credentials", str(file)


class ZooKeeperLoginTest(LoginCase):
    kind = "zookeeper"

    def setUp(self):
        super().setUp()
        self.ops = self.login("ops", f"zk://{self.server.address()}")
        self.target = self.server.new_url()
        self.call("put", "/app/a", "1")

    def test_an_open_store_stays_open_through_a_plan_a_rehearsal_and_a_move(self):
        service = self.start("--json", "shell")
        for words in (["plan"], ["start", "--rehearse"], ["start"]):
            self.call(*self.ops, "migrate", *words, "--to", self.target)
            service.send("put /app/a 2")
            self.assertNotIn("error", service.reply())
            self.call("put", "/app/b", "2")
        self.assertEqual(self.text("--store", self.target, "get", "/app/a"), "2")

    def test_a_restore_into_an_open_store_asks_whom_to_admit(self):
        dump = self.call("dump").stdout.replace(b"/app", b"/restored")
        self.assertIn("acl =", self.error(1, *self.ops, "restore", stdin=dump))
        self.error(3, "get", "/restored/a")

    def test_a_move_that_no_client_can_try_asks_whom_to_admit(self):
        move = ["migrate", "start", "--to", self.target, "--drop-acls"]
        self.assertIn("acl =", self.error(4, *self.ops, *move))
        generous = self.login("ops", f"zk://{self.server.address()}", acl="world:anyone:cdrwa")
        self.call(*generous, *move)
        self.call("put", "/app/a", "2")

    def test_a_plan_leaves_the_roots_around_its_source_open(self):
        private = self.login("ops", f"zk://{self.server.address()}", acl="auth::cdrwa")
        outer = self.server.new_url()
        self.call("--store", outer + "/app", "put", "/a", "1")
        self.call(*private, "--store", outer + "/app", "migrate", "plan", "--to", self.target)
        self.call("--store", outer, "put", "/b", "1")

    def test_a_restore_into_a_new_store_is_still_protected_by_the_login(self):
        self.call(*self.ops, "--store", self.target, "restore", stdin=self.call("dump").stdout)
        self.error(1, "--store", self.target, "get", "/app/a")

    def test_a_client_that_the_copies_would_lock_out_blocks_the_move(self):
        service = self.start("--json", "shell")
        service.send("put /app/a 2")
        service.reply()
        move = [*self.ops, "migrate", "start", "--to", self.target, "--drop-acls"]
        self.assertIn("cannot use the target", self.error(4, *move))


class EtcdRoleTest(LoginCase):
    kind = "etcd"

    def test_the_plan_names_what_the_role_lacks(self):
        guarded = self.enterContext(servers.start("etcd"))
        guarded.add_user("ops", "secret", "read", "/new")
        guarded.etcdctl("role", "grant-permission", "ops", "readwrite", "/old", "--prefix")
        guarded.etcdctl("role", "grant-permission", "ops", "readwrite", "/new/.", "--prefix")
        guarded.require_passwords()
        ops = self.login("ops", f"etcd://{guarded.address()}")

        self.call("put", "/app/a", "1")
        plan = self.json(*ops, "migrate", "plan", "--to", guarded.url("new"), code=4)
        self.assertIn('cannot write "/app" in the target', plan["blockers"][0])

        away = [*ops, "--store", guarded.url("old"), "migrate", "start"]
        away += ["--to", self.server.new_url()]
        self.assertIn("--ignore-outer-roots", self.error(4, *away))
        self.call(*away, "--ignore-outer-roots")

    def test_a_client_whose_role_ends_at_an_inner_root_hears_of_the_move(self):
        guarded = self.enterContext(servers.start("etcd"))
        guarded.add_user("ops", "secret", "readwrite", "/")
        guarded.add_user("app", "secret", "readwrite", "/old/x/")
        guarded.require_passwords()
        endpoint = f"etcd://{guarded.address()}"
        inner = [*self.login("app", endpoint), "--store", guarded.url("old/x")]
        self.call(*inner, "put", "/q/n-", "1", "--sequential")
        ops = [*self.login("ops", endpoint), "--store", guarded.url("old")]
        self.call(*ops, "migrate", "start", "--to", self.url)
        self.assertIn("has moved", self.error(1, *inner, "put", "/a", "1"))
