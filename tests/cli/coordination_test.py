"""lock, hold, locks, elect and config."""

import os
import signal

from tests.cli.harness import CommandTest, wait_for

# Says that it runs, and ends when it is sent a line.
GUEST = ["--", "sh", "-c", "echo $METASTORE_FENCE; read line"]


def is_alive(pid):
    try:
        with open(f"/proc/{pid}/stat") as stat:
            return stat.read().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


class LockTest(CommandTest):
    def test_the_program_gives_the_exit_code(self):
        self.call("lock", "/l", "--", "sh", "-c", "exit 42", code=42)
        self.call("lock", "/l", "--no-wait", "--", "sh", "-c", "kill -USR1 $$", code=138)
        self.assertIn("absent", self.error(127, "lock", "/l", "--no-wait", "--", "./absent"))

    def test_a_waiter_is_listed_and_runs_next_with_a_larger_fence(self):
        holder = self.start("lock", "/l", *GUEST)
        fence = int(holder.line())
        self.error(4, "lock", "/l", "--no-wait", *GUEST)
        self.error(4, "lock", "/l", "--wait", "200ms", *GUEST)
        waiter = self.start("lock", "/l", *GUEST)
        wait_for(lambda: self.json("locks")["locks"][0]["waiters"])
        (lock,) = self.json("locks")["locks"]
        self.assertEqual((lock["path"], len(lock["holders"]), len(lock["waiters"])), ("/l", 1, 1))
        holder.send("")
        self.assertEqual(holder.wait(), 0)
        self.assertGreater(int(waiter.line()), fence)

    def test_a_raise_lifts_the_tokens_of_a_running_holder_and_of_later_ones(self):
        holder = self.start("hold", "/h", "me", "--json")
        holder.event("held")
        above = 5 << 53
        for _ in range(2):
            self.assertEqual(self.json("tokens", "raise", "--above", str(above)), {"epoch": 6})
        self.assertGreater(holder.event("held")["token"], above)
        self.assertGreater(int(self.start("lock", "/l", *GUEST).line()), above)
        for bad in ["many", "1.5", str(2**63 - 1), str(2**63)]:
            self.error(2, "tokens", "raise", "--above", bad)

    def test_readers_and_permits_share(self):
        for path, sharing, refused in [
            ("/r", "--shared", []),
            ("/s", "--permits=2", ["--permits=2"]),
        ]:
            for _ in range(2):
                self.start("lock", path, sharing, *GUEST).line()
            self.error(4, "lock", path, "--no-wait", *refused, *GUEST)

    def test_losing_the_lock_ends_the_program_and_its_stubborn_children(self):
        script = "(trap '' TERM; exec sleep 100) & echo $!; wait"
        holder = self.start("lock", "/l", "--", "sh", "-c", script)
        child = int(holder.line())
        self.call("rm", "-r", "/l")
        self.assertEqual(holder.wait(), 7)
        self.assertFalse(is_alive(child))

    def test_the_program_keeps_the_lock_while_it_handles_a_signal(self):
        script = "trap 'echo cleaning; read line; exit 9' TERM; echo running; read line"
        holder = self.start("lock", "/l", "--", "sh", "-c", script)
        holder.line()
        holder.process.terminate()
        self.assertEqual(holder.line(), "cleaning")
        self.error(4, "lock", "/l", "--no-wait", "--", "true")
        holder.send("")
        self.assertEqual(holder.wait(), 9)
        self.call("lock", "/l", "--no-wait", "--", "true")

    def test_the_program_does_not_outlive_a_killed_command(self):
        holder = self.start("lock", "/l", "--", "sh", "-c", "echo $$; exec sleep 100")
        program = int(holder.line())
        holder.process.kill()
        wait_for(lambda: not is_alive(program))

    def test_an_interrupted_waiter_leaves_the_queue(self):
        self.start("lock", "/l", *GUEST).line()
        waiter = self.start("lock", "/l", *GUEST)
        wait_for(lambda: self.json("locks")["locks"][0]["waiters"])
        self.assertEqual(waiter.interrupt(), 130)
        self.assertEqual(self.json("locks")["locks"][0]["waiters"], [])


class HoldTest(CommandTest):
    def test_a_lock_is_held_until_a_signal_releases_it(self):
        hold = self.start("hold", "/s/1", "node\x1b", "--json")
        held = hold.reply()
        self.assertEqual(held["event"], "held")
        self.assertGreater(held["token"], 0)
        self.error(4, "hold", "/s/1", "rival")
        who = rf"pid {hold.process.pid} on \S+, for \w+, token {held['token']}"
        self.assertRegex(self.text("locks", "/s"), rf"\A/s/1\n  holds  node\\x1b  {who}\n\Z")
        self.assertEqual(hold.interrupt(signal.SIGTERM), 0)
        self.assertEqual(hold.reply()["event"], "released")
        self.error(3, "get", "/s/1")

    def test_a_takeover_makes_the_old_holder_lose(self):
        old = self.start("hold", "/s", "node", "--json")
        token = old.reply()["token"]
        new = self.start("hold", "/s", "node", "--json", "--takeover")
        self.assertGreater(new.reply()["token"], token)
        old.event("lost")
        self.assertEqual(old.wait(), 7)

    def test_a_holder_heals_after_its_session_expired(self):
        hold = self.start("hold", "/s", "node", "--json", "--session-timeout", "4s")
        token = hold.reply()["token"]
        os.kill(hold.process.pid, signal.SIGSTOP)
        wait_for(lambda: not self.json("locks")["locks"])
        os.kill(hold.process.pid, signal.SIGCONT)
        hold.event("suspended")
        self.assertGreater(hold.event("held")["token"], token)

    def test_a_follower_leads_when_the_leader_resigns(self):
        first = self.start("elect", "/e", "one", "--json")
        term = first.event("leading")
        second = self.start("elect", "/e", "two", "--json")
        self.assertEqual(second.event("following")["leader"], "one")
        self.assertEqual(first.interrupt(), 0)
        next_term = second.event("leading")
        self.assertEqual(next_term["leader"], "two")
        self.assertGreater(next_term["token"], term["token"])


class ConfigTest(CommandTest):
    def test_settings_are_set_read_watched_and_unset(self):
        watch = self.start("config", "watch", "/c", "--json")
        self.assertEqual(watch.reply(), {"config": {}})
        self.assertEqual(self.json("config", "set", "/c", "a", "1"), {"config": {"a": "1"}})
        self.assertEqual(watch.reply(), {"config": {"a": "1"}})
        self.call("config", "set", "/c", "b", "2")
        self.assertEqual(self.text("config", "get", "/c"), "a=1\nb=2\n")
        self.assertEqual(self.text("config", "get", "/c", "b"), "2\n")
        self.assertEqual(self.json("config", "unset", "/c", "a"), {"config": {"b": "2"}})
        self.error(3, "config", "get", "/c", "a")
        self.assertEqual(watch.interrupt(), 0)

    def test_a_record_that_is_no_configuration_is_left_alone(self):
        self.call("put", "/c", "not json")
        self.assertIn("/c", self.error(1, "config", "set", "/c", "a", "1"))
        self.assertEqual(self.text("get", "/c"), "not json")
