"""txn, and the shell's begin and commit."""

import json

from tests import harness as servers
from tests.cli.harness import CommandTest


class TransactionsTest(CommandTest):
    kind = "zookeeper"

    def records(self):
        return self.json("ls", "-R", "/")["children"]

    def shell(self, script, code=0):
        output = self.text("shell", "--json", stdin=script.encode(), code=code)
        return [json.loads(line) for line in output.splitlines()]

    def test_txn_applies_its_lines_however_they_were_saved(self):
        version = self.json("put", "/a", "1")["version"]
        self.call("put", "/old", "x")
        lines = [f"check /a --if-version {version}", "", "# a note", " put /b 'two words' "]
        lines += ["rm /old", "put /log/e- - --sequential"]
        results = self.json("txn", stdin="\r\n".join(lines).encode("utf-8-sig"))["results"]
        written = {"path": "/b", "version": self.json("stat", "/b")["version"]}
        self.assertEqual(results[:3], [{"path": "/a"}, written, {"path": "/old"}])
        self.assertEqual(self.text("get", "/b"), "two words")
        self.assertEqual(self.text("get", results[3]["path"]), "-")
        framed = b"begin\nput /log/e- x --sequential\ncommit\n"
        self.assertRegex(self.text("txn", stdin=framed), r"^/log/e-\d{10}\n$")

    def test_a_txn_that_fails_names_the_line_and_changes_nothing(self):
        self.call("put", "/a", "1")
        for line, code, cause in [
            ("check /a --if-absent", 4, "already exists"),
            ("check /nothing", 4, "does not exist"),
            ("put /a 2 --if-version 7", 4, "expected version"),
            ("rm /nothing", 3, "does not exist"),
            ("put /b again", 2, "twice"),
            ("put /c x --ephemeral", 2, "ephemeral"),
            ("rm -r /a", 2, "rm -r"),
            ("get /a", 2, "put, rm and check"),
            ("rollback", 2, "put, rm and check"),
            ("ptu /c x", 2, "ptu"),
        ]:
            with self.subTest(line):
                message = self.error(code, "txn", stdin=f"put /b x\n\n{line}\n".encode())
                self.assertRegex(message, f"line 3: .*{cause}")
        self.assertIn("carriage return", self.error(2, "txn", stdin=b"# note\rput /b x\r"))
        self.assertIn("line 41", self.error(2, "txn", stdin=b"check /a\n" * 50))
        self.assertIn("before `commit`", self.error(2, "txn", stdin=b"begin\nput /b x\n"))
        self.assertEqual(self.records(), ["/a"])

    def test_the_shell_collects_lines_and_answers_each_once(self):
        replies = self.shell(
            "begin\nput /a 1\nget /a\nput /b 2\ncommit\n"
            "begin\nrm /a\nrollback\n"
            "begin\nrm /a\ncheck /b --if-absent\ncommit\n"
            "get /a\ncommit\n"
        )
        self.assertEqual(len(replies), 14)
        self.assertEqual(replies[2]["error"], "not_found")
        self.assertEqual([result["path"] for result in replies[4]["results"]], ["/a", "/b"])
        self.assertEqual(replies[11]["error"], "bad_version")
        self.assertIn("line 11", replies[11]["message"])
        self.assertEqual(replies[12]["value"], "1")
        self.assertEqual(replies[13]["error"], "invalid_argument")

    def test_the_shell_commits_nothing_after_a_refused_line_or_without_commit(self):
        for line in "ptu /b 2", "put b 2", "config set /config key value", "begin":
            with self.subTest(line):
                replies = self.shell(f"begin\nput /a 1\n{line}\nput /c 3\ncommit\n")
                self.assertIn("line 3", replies[4]["message"])
        for start in "begin transaction", "BEGIN", "begin # a note", "begn\ncheck /nothing":
            with self.subTest(start):
                self.assertIn("error", self.shell(f"{start}\nput /a 1\ncommit\n")[-1])
        self.assertIn("not committed", self.error(2, "shell", stdin=b"begin\nput /a 1\n"))
        self.assertIn("`txn`", self.error(2, "begin"))
        self.assertEqual(self.records(), [])

    def test_oxia_refuses_them_and_a_move_there_is_blocked(self):
        target = self.enterContext(servers.start("serve")).new_url()
        self.assertIn("no transactions", self.error(1, "--store", target, "txn", stdin=b"put /a 1"))
        shell = self.start("shell", "--json")
        for line in "begin", "put /a 1", "commit":
            shell.send(line)
            self.assertNotIn("error", shell.reply())
        (blocker,) = self.json("migrate", "plan", "--to", target, code=4)["blockers"]
        self.assertIn("transactions", blocker)
