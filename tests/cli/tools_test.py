"""cp, diff, edit, evict, rm --dry-run, watch --values, and walks past unreadable records."""

import json
import re
import socket
from pathlib import Path

from tests import harness as servers
from tests.cli.harness import CommandTest
from tests.migration.backup_case import made_up


class ToolTest(CommandTest):
    editor = "false"

    def environment(self):
        return super().environment() | {"EDITOR": self.editor, "TMPDIR": str(self.folder)}

    def fill(self, records):
        lines = [f'put {path} "{value}"\n' for path, value in records.items()]
        self.call("shell", stdin="".join(lines).encode())


class CopyTest(ToolTest):
    def test_a_subtree_is_copied_to_another_kind_of_store_and_back(self):
        self.fill({"/a": "top", "/a/b/c": "\\xff\\x00", "/a/b-c": "", "/ab": "beside"})
        holder = self.start("hold", "/a/lock", "me")
        holder.line()
        other = self.enterContext(servers.start("etcd")).new_url()
        copied = self.json("cp", "-r", "/a/", "/x/y", "--to", other)
        self.assertEqual(copied, {"records": 4, "unchanged": 0, "ephemeral": ["/a/lock"]})
        self.assertEqual(self.call("get", "/x/y/b/c", "--store", other).stdout, b"\xff\x00")
        self.assertEqual(self.json("diff", "/a", "/x/y", "--to", other)["differences"], [])
        found = self.json("diff", "/a", "/x/y", "--to", other, "--ephemeral", code=4)
        self.assertEqual(found["differences"], ["/a/lock: only in the first"])

        # On etcd /x is only implied, and here it becomes an empty record.
        back = self.server.new_url()
        self.call("cp", "-r", "/", "/", "--store", other, "--to", back)
        self.call("diff", "/", "/", "--store", other, "--to", back)
        self.call("diff", "/", "/", "--store", back, "--to", other)

    def test_a_conflict_stops_the_copy_before_it_writes(self):
        self.fill({"/a/1": "one", "/a/2": "two", "/a/3": "three", "/b/2": "other", "/b/4": ""})
        self.assertIn("/b/2", self.error(4, "cp", "-r", "/a", "/b"))
        self.assertEqual(
            self.json("diff", "/a", "/b", code=4)["differences"],
            [
                "/a/1: only in the first",
                "/a/2: the values differ (3 and 5 bytes)",
                "/a/3: only in the first",
                "/b/4: only in the second",
            ],
        )
        self.assertEqual(self.json("cp", "-r", "/a", "/b", "--overwrite")["records"], 3)
        self.assertEqual(self.json("cp", "-r", "/a", "/b")["records"], 0)
        self.assertEqual(self.text("diff", "/a", "/b", code=4), "/b/4: only in the second\n")

    def test_one_record_is_copied_but_never_over_a_lock(self):
        self.fill({"/a": "1", "/a/child": "2"})
        self.call("cp", "/a", "/b")
        self.assertEqual((self.text("get", "/b"), self.text("ls", "/b")), ("1", ""))
        self.start("hold", "/lock", "me").line()
        self.assertIn("/lock", self.error(2, "cp", "/a", "/lock", "--overwrite"))
        self.assertIn("/none", self.error(3, "cp", "/none", "/c"))
        self.assertIn("/none", self.error(3, "diff", "/none", "/nor"))
        for words in ["-r /a /a/b", "-r /a/child /a", "/a /a", "/a /.metastore/a", "/a /", "/a b"]:
            self.error(2, "cp", *words.split())
        self.error(2, "cp", "-r", "/a", "/a/b", "--to", self.url)

    def test_a_dry_run_lists_what_would_go_and_fails_as_the_delete_would(self):
        self.fill({"/t/b/x": "1", "/t/a": "2", "/u": "3"})
        paths = ["/t", "/t/a", "/t/b", "/t/b/x"]
        self.assertEqual(self.json("rm", "-r", "--dry-run", "/t")["paths"], paths)
        self.assertEqual(self.text("rm", "--dry-run", "/u"), "/u\n")
        self.error(4, "rm", "--dry-run", "/t")
        self.error(4, "rm", "--dry-run", "/u", "--if-version", "999")
        self.error(3, "rm", "-r", "--dry-run", "/none")
        self.error(2, "rm", "-r", "--dry-run", "/.metastore")
        self.assertIn("--dry-run", self.error(2, "txn", stdin=b"rm /u --dry-run\n"))
        self.assertEqual(self.json("ls", "-R", "/")["children"], [*paths, "/u"])


class EditTest(ToolTest):
    def kept(self, message):
        return Path(re.search(r"kept in (.*)", message)[1]).read_bytes()

    def test_a_record_is_created_changed_and_left_alone(self):
        self.editor = "echo 10 >"
        self.assertTrue(self.json("edit", "/a")["changed"])
        self.assertEqual(self.text("get", "/a"), "10")
        self.assertFalse(self.json("edit", "/a")["changed"])
        self.call("put", "/a", "one\ntwo\n")
        self.editor = "sed -i s/two/three/"
        self.call("edit", "/a")
        self.assertEqual(self.text("get", "/a"), "one\nthree\n")
        self.assertEqual(list(self.folder.iterdir()), [])

    def test_text_that_cannot_be_written_is_kept(self):
        for editor, code, text, value in [
            (f"{servers.command()} put /a theirs; echo mine >", 4, b"mine\n", "theirs"),
            ('echo half > "$1"; false', 1, b"half\n", "old"),
            ("head -c 1000001 /dev/zero >", 2, bytes(1_000_001), "old"),
        ]:
            self.call("put", "/a", "old")
            self.editor = editor
            self.assertEqual(self.kept(self.error(code, "edit", "/a")), text)
            self.assertEqual(self.text("get", "/a"), value)

    def test_a_line_break_of_windows_is_dropped_whole(self):
        for old, saved, new in [("a\r\nb", r"a\r\nc\r\n", b"a\r\nc"), ("a\r", r"b\r\n", b"b\r")]:
            self.call("put", "/a", old)
            self.editor = f"printf '{saved}' >"
            self.call("edit", "/a")
            self.assertEqual(self.call("get", "/a").stdout, new)

    def test_what_the_editor_prints_stays_out_of_the_json(self):
        self.editor = "echo"
        self.assertFalse(self.json("edit", "/a")["changed"])

    def test_a_value_that_could_not_be_written_back_is_refused_first(self):
        self.call("restore", stdin=made_up({"path": "/a", "value": "x" * 1_100_000}))
        self.editor = f"touch {self.folder}/ran"
        self.assertIn("1,100,000", self.error(2, "edit", "/a"))
        self.assertEqual(list(self.folder.iterdir()), [])

    def test_a_missing_editor_and_a_lock_are_named(self):
        self.editor = "no-such-editor"
        self.assertIn("no-such-editor", self.error(1, "edit", "/a"))
        self.start("hold", "/lock", "me").line()
        self.assertIn("ephemeral", self.error(2, "edit", "/lock"))
        self.assertEqual(list(self.folder.iterdir()), [])


class WatchTest(ToolTest):
    def test_events_come_with_their_values(self):
        self.call("put", "/w", "")
        watch, plain = (self.start("watch", "/w", "--values", *how) for how in (["--json"], []))
        watch.event("ready")
        plain.line()
        written = self.json("put", "/w/a", "one\n\x1b")
        self.assertEqual(
            watch.event("created"), written | {"event": "created", "value": "one\n\x1b"}
        )
        self.assertEqual(plain.line(), "created /w/a = one\\x0a\\x1b")
        self.call("put", "/w/a", "-", stdin=b"\xff")
        self.assertEqual(watch.event("modified")["value_base64"], "/w==")
        self.call("rm", "/w/a")
        self.assertIsNone(watch.event("deleted")["value"])
        self.assertEqual(watch.interrupt(), 0)


class SharedZooKeeperTest(ToolTest):
    kind = "zookeeper_admin"

    def on_server(self, path):
        return f"/{self.url.rpartition('/')[2]}{path}"

    def protect(self):
        self.fill({"/t/a": "1", "/t/secret/key": "2", "/t/z/last": "3"})
        self.server.set_acl(self.on_server("/t/secret"), "owner:rwcda")

    def test_each_walk_goes_on_past_a_record_that_it_may_not_read(self):
        self.protect()
        self.start("hold", "/t/z/lock", "me").line()
        for words, shown in [
            ("ls -R /t", "/t/z/last"),
            ("ls -l /t", "unreadable"),
            ("ls -l -R /t", "/t/z/last"),
            ("tree /t", "last"),
            ("locks", "/t/z/lock"),
            ("clients", "/t/z/lock"),
            ("rm -r --dry-run /t", "/t/z/last"),
            ("diff /t /none", "/t/z/last"),
            ("cp -r /t /copy", "copied"),
        ]:
            with self.subTest(words):
                result = self.call(*words.split(), code=1)
                self.assertIn(shown, result.stdout.decode())
                self.assertIn("/t/secret", result.stderr.decode())
                self.assertEqual(self.json(*words.split(), code=1)["unreadable"], ["/t/secret"])
        self.assertEqual(self.text("get", "/copy/z/last"), "3")

        reply = json.loads(self.text("shell", "--json", stdin=b"tree /t\n"))
        self.assertEqual(
            (reply["error"], reply["unreadable"]), ("permission_denied", ["/t/secret"])
        )

    def test_rm_deletes_all_that_it_may(self):
        self.protect()
        self.assertEqual(self.json("rm", "-r", "/t", code=1)["refused"], ["/t/secret"])
        self.assertEqual(self.text("ls", "/t"), "secret\n")

    def test_a_copy_does_not_drop_an_access_list_unasked(self):
        self.call("put", "/t/guarded", "1")
        self.server.set_acl(self.on_server("/t/guarded"), "owner:rwcda", "anyone:r")
        self.assertIn("/t/guarded", self.error(2, "cp", "-r", "/t", "/copy"))
        self.error(3, "get", "/copy")
        self.call("cp", "-r", "/t", "/copy", "--drop-acls")

    def test_a_diff_compares_access_lists_on_request(self):
        self.fill({f"/{top}/{name}": "1" for top in "ab" for name in ("guarded", "open")})
        self.call("diff", "/a", "/b", "--acls")
        self.server.set_acl(self.on_server("/a/guarded"), "anyone:ra")
        self.call("diff", "/a", "/b")
        found = self.json("diff", "/a", "/b", "--acls", code=4)["differences"]
        self.assertEqual(found, ["/a/guarded: the access lists differ"])
        self.assertIn("--acls", self.error(2, "diff", "/a", "/b", "--acls", "--to", "memory:"))

    def test_holders_have_their_host_age_and_token(self):
        hold = self.start("hold", "/l/shard", "node-1", "--json")
        token = hold.reply()["token"]
        mutex = self.start("lock", "/l/mutex", "--", "sh", "-c", "echo $METASTORE_FENCE; read line")
        fence = int(mutex.line())
        shell = self.start("shell", "--json")
        shell.send("put /l/up here --ephemeral")
        shell.reply()

        seen = [
            (lock["path"], lock["kind"], holder["pid"], holder["token"])
            for lock in self.json("locks")["locks"]
            for holder in lock["contenders"]
            if holder["host"] == socket.gethostname() and holder["age_seconds"] >= 0
        ]
        expected = [
            ("/l/mutex", "queued", mutex.process.pid, fence),
            ("/l/shard", "resource", hold.process.pid, token),
            ("/l/up", "ephemeral", shell.process.pid, None),
        ]
        self.assertEqual(seen, expected)

        clients = {client["pid"]: client for client in self.json("clients")["clients"]}
        owned = [(clients[pid]["holds"], clients[pid]["ephemerals"]) for _, _, pid, _ in expected]
        self.assertEqual(owned, [(["/l/mutex"], []), (["/l/shard"], []), ([], ["/l/up"])])
        client = clients[hold.process.pid]
        self.assertEqual(client["url"], self.url)
        self.assertIn(client["release"], self.text("--version"))

        stat = self.json("stat", "/l/shard")
        self.assertEqual((stat["owner"], stat["host"]), (client["session"], client["host"]))
        self.assertEqual(self.json("stat", "/l")["child_count"], 3)
        self.assertIn(f"{client['pid']}@{client['host']}", self.text("ls", "-l", "/l"))

    def test_another_programs_ephemeral_record_is_no_lock_and_cannot_be_evicted(self):
        self.call("put", "/brokers", "")
        kazoo = self.enterContext(self.server._super_user())
        kazoo.create(self.on_server("/brokers/1"), b"kafka", ephemeral=True)
        self.assertEqual([lock["kind"] for lock in self.json("locks")["locks"]], ["ephemeral"])
        (outsider,) = self.json("clients")["outsiders"]
        self.assertEqual(outsider["session"], f"{kazoo.client_id[0]:016x}")
        self.assertIn(outsider["session"], self.error(1, "evict", "/brokers/1"))
        self.assertEqual(self.text("get", "/brokers/1"), "kafka")


class EvictTest(ToolTest):
    def test_an_evicted_holder_is_named_and_exits(self):
        hold = self.start("hold", "/s", "node-1", "--json")
        token = hold.reply()["token"]
        (evicted,) = self.json("evict", "/s")["evicted"]
        expected = {"name": "node-1", "pid": hold.process.pid, "token": token}
        self.assertLessEqual(expected.items(), evicted.items())
        self.assertEqual((hold.reply()["event"], hold.wait()), ("lost", 7))
        self.assertIn("/s", self.error(3, "evict", "/s"))

    def test_the_program_under_a_lock_has_ended_before_the_next_one_starts(self):
        done = self.folder / "done"
        script = f"trap 'touch {done}; exit' TERM; echo running; read line"
        holder = self.start("lock", "/l", "--", "sh", "-c", script)
        holder.line()
        waiter = self.start("lock", "/l", "--", "test", "-e", str(done))
        self.call("evict", "/l")
        self.assertEqual((holder.wait(), waiter.wait()), (7, 0))
