"""`rocksdb:` on a small file system of its own, which fills up."""

import contextlib
import subprocess

from tests.cli.harness import CommandTest

FAILED = 1
VALUE = "x" * 100_000


class FullDiskTest(CommandTest):
    kind = None

    def setUp(self):
        super().setUp()
        mount = ["mount", "-t", "tmpfs", "-o", "size=28m", "tmpfs", self.folder]
        if subprocess.run(mount, capture_output=True).returncode != 0:
            self.skipTest("this user may not mount a file system")
        self.addCleanup(subprocess.run, ["umount", "--lazy", self.folder], check=True)
        self.url = f"rocksdb:{self.folder}/store"
        self.filler = self.folder / "filler"

    def fill(self):
        with contextlib.suppress(OSError), self.filler.open("ab", buffering=0) as file:
            for _ in range(30):
                file.write(bytes(1 << 20))

    def ask(self, shell, line):
        shell.send(line)
        return shell.reply()

    def test_a_running_client_keeps_its_session_and_writes_again_once_there_is_room(self):
        shell = self.start("--json", "shell")
        for line in "put /kept 1", "put /spare 1", "put --ephemeral /alive 1":
            self.assertNotIn("error", self.ask(shell, line))
        self.fill()

        refusal = self.ask(shell, f"put /large {VALUE}")
        self.assertEqual(refusal["error"], "overloaded")
        self.assertRegex(refusal["message"], "the disk of .*/store.* is full")
        self.assertNotIn("error", self.ask(shell, "rm /spare"))

        self.filler.unlink()
        self.assertNotIn("error", self.ask(shell, f"put /large {VALUE}"))
        self.assertEqual(self.ask(shell, "get /alive")["value"], "1")

    def test_new_clients_read_and_delete_while_something_takes_all_the_room_it_can(self):
        # More than the reserve is still in the write-ahead log, so it cannot be flushed.
        lines = "".join(f"put /data/{n} {VALUE}\n" for n in range(80))
        self.call("shell", stdin=lines.encode())
        for n in range(3):
            self.fill()
            self.assertEqual(self.text("get", f"/data/{n}"), VALUE)
            self.call("rm", f"/data/{n}")
            self.assertIn("is full", self.error(FAILED, "put", "/new", "1"))

        self.filler.unlink()
        self.call("put", "/new", "1")
        self.assertEqual(len(self.text("ls", "/data").split()), 77)

    def test_a_store_that_has_filled_the_disk_loses_nothing_and_makes_room_by_deleting(self):
        shell = self.start("--json", "shell")
        replies = [self.ask(shell, f"put /data/{n} {VALUE}") for n in range(300)]
        shell.process.stdin.close()
        shell.wait()
        self.assertEqual({reply.get("error") for reply in replies}, {None, "overloaded"})
        stored = {str(n) for n, reply in enumerate(replies) if "error" not in reply}
        self.assertEqual(set(self.text("ls", "/data").split()), stored)

        self.call("rm", "-r", "/data")
        self.call("put", "/new", VALUE)
