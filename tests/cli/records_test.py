"""get, stat, ls, tree, put, rm, watch, shell and serve."""

import base64
import http.client
import json
import os
import signal
import subprocess
import termios

from tests.cli.harness import CommandTest, wait_for


def await_prompt(keyboard, screen):
    screen.until(b"metastore> ")
    # The prompt comes just before the editor takes the keyboard over.
    wait_for(lambda: not termios.tcgetattr(keyboard)[3] & termios.ICANON)


class RecordsTest(CommandTest):
    def test_a_record_reads_back_with_its_version(self):
        written = self.json("put", "/a/b", "héllo")
        self.assertEqual(written["path"], "/a/b")
        self.assertIsInstance(written["version"], str)
        self.assertEqual(self.text("get", "/a/b", "--fresh"), "héllo")
        self.assertEqual(self.json("get", "/a/b"), written | {"value": "héllo"})
        expected = written | {"ephemeral": False, "created_by_self": False}
        self.assertLessEqual(expected.items(), self.json("stat", "/a/b").items())

    def test_the_largest_binary_value_survives(self):
        value = (bytes(range(256)) * 4000)[:1_000_000]
        self.call("put", "/big", "-", stdin=value)
        self.assertEqual(self.call("get", "/big").stdout, value)
        self.assertEqual(base64.b64decode(self.json("get", "/big")["value_base64"]), value)

    def test_conflicts_and_absence_have_their_codes(self):
        old = self.json("put", "/a", "1", "--if-absent")["version"]
        new = self.json("put", "/a", "2", "--if-version", old)["version"]
        self.error(4, "put", "/a", "3", "--if-absent")
        self.error(4, "put", "/a", "3", "--if-version", old)
        self.error(4, "rm", "/a", "--if-version", old)
        self.assertEqual(self.text("get", "/a"), "2")
        self.assertEqual(self.json("rm", "/a", "--if-version", new), {"path": "/a"})
        for command in ["get", "stat", "rm"]:
            self.assertIn("/a", self.error(3, command, "/a"))

    def test_a_tree_is_listed_drawn_and_removed(self):
        self.call("shell", stdin=b"put /t/b/x 1\nput /t/a 2\nput /u 3\n")
        self.assertEqual(self.json("ls", "/t/"), {"children": ["a", "b"]})
        self.assertEqual(self.text("ls", "-R", "/"), "/t\n/t/a\n/t/b\n/t/b/x\n/u\n")
        self.assertEqual(self.text("tree", "/t"), "/t\n├── a\n└── b\n    └── x\n")
        self.error(4, "rm", "/t")
        self.call("rm", "-r", "/t")
        self.assertEqual(self.text("ls", "-R", "/"), "/u\n")

    def test_sequential_puts_print_rising_paths(self):
        first, second = (self.text("put", "/q/job-", "x", "--sequential") for _ in range(2))
        self.assertRegex(first, r"^/q/job-\d{10}\n$")
        self.assertLess(first, second)

    def test_a_terminal_gets_no_escape_codes_from_a_value(self):
        self.call("put", "/a", "one\n\x1b[2Jtwo")
        _, _, screen = self.on_terminal("get", "/a")
        self.assertEqual(screen.until(b"two\r\n"), b"one\r\n\\x1b[2J")

    def test_watch_streams_changes_until_interrupted(self):
        watch = self.start("watch", "/w", "--json")
        self.assertEqual(watch.reply(), {"event": "ready", "path": "/w"})
        for words, event in [("put /w/a 1", "created"), ("put /w/a 2", "modified")]:
            self.call(*words.split())
            while watch.event(event)["path"] != "/w/a":
                pass
        self.call("rm", "/w/a")
        self.assertEqual(watch.event("deleted")["path"], "/w/a")
        self.assertEqual(watch.interrupt(), 0)

    def test_watch_ends_quietly_when_its_reader_goes(self):
        watch = self.start("watch", "/w")
        self.assertEqual(watch.line(), "ready /w")
        watch.process.stdout.close()
        self.assertEqual(watch.wait(), 0)
        self.assertEqual(watch.process.stderr.read(), b"")

    def test_ctrl_c_ends_a_command_whose_reader_is_stuck(self):
        self.call("put", "/big", "-", stdin=b"x" * 1_000_000)
        get = self.start("get", "/big")
        get.output.until(b"x")
        self.assertEqual(get.interrupt(), 130)


class ShellTest(CommandTest):
    def test_each_command_gets_exactly_one_reply(self):
        script = (
            '\ufeffput /a "two words"\r\n\r\n# note\r\nget /a\r\nget /none\nput /a "open\n'
            f"watch /a\nget /a --store memory:\nput /a {'x' * 5_100_000}\nhelp\nls /"
        )
        output = self.text("shell", "--json", stdin=script.encode())
        replies = [json.loads(line) for line in output.splitlines()]
        errors = [reply.get("error") for reply in replies]
        self.assertEqual(errors, [None, None, "not_found", *["invalid_argument"] * 4, None, None])
        self.assertEqual(replies[1]["value"], "two words")
        self.assertIn("/none", replies[2]["message"])
        self.assertEqual(replies[-1], {"children": ["a"]})

    def test_a_script_reports_the_line_and_code_of_a_failure(self):
        result = self.call("shell", code=3, stdin=b"put /a 1\nget /b\nget /a\nexit\nget /a\n")
        self.assertEqual(result.stdout, b"1\n")
        self.assertIn(b"line 2:", result.stderr)

    def test_an_ephemeral_record_ends_with_the_shell(self):
        shell = self.start("shell", "--json")
        shell.send("put /e here --ephemeral\nstat /e")
        shell.reply()
        self.assertTrue(shell.reply()["created_by_self"])
        seen = self.json("stat", "/e")
        self.assertEqual((seen["ephemeral"], seen["created_by_self"]), (True, False))
        self.assertEqual(shell.interrupt(signal.SIGTERM), 143)
        self.error(3, "get", "/e")

    def test_a_terminal_has_completion_and_a_lasting_history(self):
        self.call("put", "/apple/core", "seeds")
        for keys in [b"ge\t/ap\t/c\t\n", b"\x1b[A\n"]:
            shell, keyboard, screen = self.on_terminal("shell")
            await_prompt(keyboard, screen)
            os.write(keyboard, keys)
            screen.until(b"seeds")
            await_prompt(keyboard, screen)
            os.write(keyboard, b"\x04")
            self.assertEqual(shell.wait(60), 0)

    def test_a_signal_at_the_prompt_spares_the_rest_of_the_process_group(self):
        shell, keyboard, screen = self.on_terminal("shell")
        await_prompt(keyboard, screen)
        with subprocess.Popen("cat", stdin=subprocess.PIPE, process_group=shell.pid) as neighbour:
            shell.terminate()
            code = shell.wait(60)
        self.assertEqual((neighbour.returncode, code), (0, 143))

    def test_ctrl_c_at_the_prompt_drops_only_the_line(self):
        shell, keyboard, screen = self.on_terminal("shell")
        await_prompt(keyboard, screen)
        os.write(keyboard, b"nonsense")
        screen.until(b"nonsense")
        shell.send_signal(signal.SIGINT)
        await_prompt(keyboard, screen)
        os.write(keyboard, "put /a é\nexit\n".encode())
        self.assertEqual(shell.wait(60), 0)
        self.assertEqual(self.text("get", "/a"), "é")


class ServeTest(CommandTest):
    kind = None

    def serve(self):
        server = self.start(
            "serve", "--json", "--listen", "127.0.0.1:0", "--data", f"{self.folder}/d"
        )
        self.url = f"oxia://{server.reply()['listening']}"
        return server

    def test_it_prints_its_real_port_and_keeps_its_data(self):
        server = self.serve()
        self.call("put", "/a", "kept")
        self.assertEqual(server.interrupt(signal.SIGTERM), 0)
        self.assertEqual(server.process.stderr.read(), b"")
        self.serve()
        self.assertEqual(self.text("get", "/a"), "kept")

    def test_an_address_in_use_is_named(self):
        self.serve()
        address = self.url.removeprefix("oxia://")
        self.assertIn(address, self.error(5, "serve", "--listen", address))

    def test_metrics_count_requests_and_sessions(self):
        server = self.start(
            "serve", "--json", "--listen", "127.0.0.1:0", "--metrics", "127.0.0.1:0"
        )
        addresses = server.reply()
        self.url = f"oxia://{addresses['listening']}"

        def scrape():
            connection = http.client.HTTPConnection(addresses["metrics"])
            self.addCleanup(connection.close)
            connection.request("GET", "/metrics")
            lines = connection.getresponse().read().decode().splitlines()
            samples = (line.rsplit(" ", 1) for line in lines if not line.startswith("#"))
            return {name.removeprefix("metastore_server_"): float(n) for name, n in samples}

        writes = 'request_duration_seconds_count{kind="write"}'
        self.assertEqual((scrape()[writes], scrape()["sessions"]), (0, 0))
        holder = self.start("--json", "--session-timeout", "2s", "hold", "/lock", "me")
        holder.reply()
        for name in (writes, 'batch_size_sum{kind="read"}', "sessions", "open_calls"):
            self.assertGreater(scrape()[name], 0, name)
        holder.process.kill()
        wait_for(lambda: scrape()["sessions"] == 0)
        self.assertGreater(scrape()["sessions_expired_total"], 0)

        for code, address in ((5, addresses["metrics"]), (2, "nonsense")):
            error = self.error(code, "serve", "--listen", "127.0.0.1:0", "--metrics", address)
            self.assertIn(address, error)
        self.assertEqual(server.interrupt(), 0)
