"""Help, and bad input."""

import subprocess

from tests import harness as servers
from tests.cli.harness import CommandTest, wait_for


class UsageTest(CommandTest):
    kind = None

    def test_help_lists_commands_and_gives_examples(self):
        self.assertIn("migrate start", self.text("--help"))
        self.assertIn("migrate start", self.text(code=2))
        self.assertIn("metastore migrate abort", self.text("migrate", "--help"))
        self.assertIn("Examples:\n  metastore put ", self.text("put", "-h"))
        self.assertEqual(self.text("help", "config", "set"), self.text("config", "set", "--help"))
        self.assertRegex(self.text("--version"), r"^metastore \d+\.\d+\.\d+\n$")

    def test_a_typo_gets_a_suggestion(self):
        self.assertIn('did you mean "get"', self.error(2, "gte", "/a"))
        self.assertIn('did you mean "rm"', self.error(2, "del", "/a"))
        self.assertIn('did you mean "start"', self.error(2, "migrate", "strat"))
        self.assertIn('did you mean "--if-absent"', self.error(2, "put", "/a", "b", "--ifabsent"))
        self.assertNotIn("did you mean", self.error(2, "xylophone"))

    def test_bad_usage_says_what_is_wrong(self):
        for words, cause in [
            ("get", "too few"),
            ("put /a two words", '"words"'),
            ("migrate", "plan, start"),
            ("migrate start", "--to is missing"),
            ("get /a --timeout", "needs a value"),
            ("get /a --timeout 30", "500ms, 30s or 2m"),
            ("get /a --timeout 0s", "more than zero"),
            ("get /a --json=no", "takes no value"),
            ("put /a b --if-absent --if-version 1", "not both"),
            ("put /a b --if-version x", '"x"'),
            ("put /a b --ephemeral", "hold"),
            ("lock /a --permits 0 -- true", "--permits"),
            ("ensemble remove one", '"one"'),
            ("restore /no/such/file", "/no/such/file"),
        ]:
            with self.subTest(words):
                self.assertIn(cause, self.error(2, *words.split()))

    def test_a_malformed_url_is_named(self):
        self.assertIn("redis", self.error(2, "get", "/a", "--store", "redis://127.0.0.1:1"))
        self.assertIn("port", self.error(2, "get", "/a", "--store", "zk://127.0.0.1:port"))
        self.assertIn("99999", self.error(2, "get", "/a", "--store", "oxia://127.0.0.1:99999"))
        self.error(2, "get", "/a", "--store", "")

    def test_bad_paths_and_values_are_refused_without_asking_the_server(self):
        self.url = self.unreachable("zk")
        for path in ["a", "", "/a/", "/a//b", "/a/../b", "/a\x1b[2J", "/\N{GRINNING FACE}"]:
            with self.subTest(path):
                self.assertNotIn("\x1b", self.error(2, "put", path, "value"))
        self.assertIn("1,000,000", self.error(2, "put", "/a", "-", stdin=b"x" * 1_000_001))

    def test_an_unreachable_server_is_named(self):
        for scheme in ["zk", "oxia", "etcd"]:
            with self.subTest(scheme):
                self.url = self.unreachable(scheme)
                message = self.error(5, "put", "/a", "b", "--timeout", "500ms")
                self.assertIn(self.url.partition("://")[2], message)

    def test_only_verbose_adds_to_the_one_line_of_an_error(self):
        for scheme in ["zk", "oxia", "etcd"]:
            with self.subTest(scheme):
                self.url = self.unreachable(scheme)
                words = "get", "/a", "--timeout", "1s"
                self.assertEqual(len(self.error(5, *words).splitlines()), 1)
                self.assertGreater(len(self.error(5, *words, "--verbose").splitlines()), 1)

    def test_ctrl_c_ends_the_wait_for_a_server(self):
        silent = self.enterContext(servers.reserve_port())
        silent.listen()
        silent.settimeout(60)
        self.url = f"zk://127.0.0.1:{silent.getsockname()[1]}"
        put = self.start("put", "/a", "b", "--timeout", "10m")
        self.enterContext(silent.accept()[0])
        self.assertEqual(put.interrupt(), 130)

    def test_output_that_cannot_be_written_is_a_failure(self):
        with open("/dev/full", "wb") as full:
            process = self.spawn("help", stdout=full, stderr=subprocess.DEVNULL)
        wait_for(lambda: process.poll() is not None)
        self.assertEqual(process.returncode, 1)

    def test_bash_completes_commands_and_options(self):
        def complete(line):
            script = self.text("completion") + '_metastore; echo "${COMPREPLY[@]}"'
            env = {"COMP_LINE": line, "COMP_POINT": str(len(line))}
            return subprocess.check_output(["bash", "-c", script], env=env, text=True).split()

        self.assertEqual(complete("metastore mig"), ["migrate"])
        self.assertEqual(complete("metastore --store zk://h:1 migrate st"), ["start", "status"])
        self.assertEqual(complete("metastore put /a b --if-"), ["--if-version", "--if-absent"])
        self.assertEqual(complete("metastore get --credentials "), [])

    def test_the_manual_and_the_docs_cover_every_command(self):
        listing = self.text("help").partition("Commands:\n")[2].partition("\n\n")[0]
        manual, docs = self.text("manual"), (servers.base.ROOT / "docs/cli.md").read_text()
        for line in listing.splitlines():
            words = line[:29].split()
            name = " ".join(word for word in words if word.isalpha() and word.islower())
            self.assertIn(f".SS \\&metastore {name}", manual)
            self.assertIn(f"`{name}", docs)
