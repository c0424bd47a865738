"""The command on a ZooKeeper that demands mutual TLS and Kerberos, and moves to and from it."""

from pathlib import Path

from tests import harness as servers
from tests.cli.harness import CommandTest


class SecuredZooKeeperTest(CommandTest):
    """The default store is on `metastore serve`, which asks for nothing."""

    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.secured = cls.enterClassContext(
            servers.start("zookeeper_secured", tls="mutual", sasl="gssapi")
        )

    def setUp(self):
        super().setUp()
        self.target = self.secured.new_url()
        self.login = ["--credentials", self.secured.credentials()]

    def environment(self):
        return super().environment() | {"KRB5_CONFIG": self.secured.kdc.configuration()}

    def ask(self, service, line):
        service.send(line)
        reply = service.reply()
        self.assertNotIn("error", reply)
        return reply

    def test_a_running_service_moves_in_and_out_again_with_nothing_in_the_clear(self):
        address = self.secured.capture()
        self.target = f"zk://{address}/moved?tls=true"
        self.login = ["--credentials", self.secured.credentials("app", address)]
        service = self.start(*self.login, "--json", "shell")
        self.ask(service, "put /telltale/a 1")
        self.ask(service, "put --ephemeral /telltale/alive 1")

        self.call(*self.login, "migrate", "start", "--to", self.target)
        self.ask(service, "put /telltale/a 2")
        inside = [*self.login, "--store", self.target]
        self.assertEqual(self.text(*inside, "get", "/telltale/a"), "2")
        self.assertEqual(self.text(*inside, "get", "/telltale/alive"), "1")
        # The old store names the new one, and gives away nothing that opens it.
        self.assertIn("TLS", self.error(1, "get", "/telltale/a"))

        last = self.server.new_url()
        self.call(*inside, "migrate", "start", "--to", last, "--drop-acls")
        self.ask(service, "put /telltale/a 3")
        self.assertEqual(self.text("--store", last, "get", "/telltale/a"), "3")
        self.assertEqual(self.text("--store", last, "get", "/telltale/alive"), "1")
        self.assertEqual(self.secured.captured_clear(), 0)
        self.assertEqual(self.secured.captured("telltale"), 0)

    def test_a_client_without_credentials_for_the_target_blocks_the_move(self):
        service = self.start("--json", "shell")
        self.ask(service, "put /a 1")
        result = self.call(*self.login, "migrate", "start", "--to", self.target, code=4)
        self.assertIn(b"takes only TLS", result.stdout + result.stderr)
        self.ask(service, "put /a 2")

    def test_info_learns_the_release_over_tls(self):
        self.assertRegex(self.text(*self.login, "--store", self.target, "info"), r"\b3\.\d+\.\d+")

    def test_other_backends_refuse_a_keytab(self):
        file = Path(self.folder, "credentials")
        file.write_text(f"[{self.url}]\nkeytab_file = app.keytab\n")
        self.assertIn("only ZooKeeper", self.error(2, "--credentials", str(file), "get", "/a"))
