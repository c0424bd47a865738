"""Moves back under the first URL, on real servers."""

import datetime
import getpass
import json
import signal
import subprocess

from kazoo.client import KazooClient
from kazoo.exceptions import NoAuthError
from kazoo.security import OPEN_ACL_UNSAFE

from bench import service
from tests import harness as servers
from tests.cli.harness import PATIENCE, CommandTest, Running, wait_for
from tests.migration.backup_case import OTHER, OWNER, READABLE, ZooKeeperCase, made_up, root_of
from tests.migration.released_test import released_command

LOCKS = 70


class ServiceTest(CommandTest):
    """`metastore serve` stands for Oxia. The subclass uses Oxia's own server."""

    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.zookeeper = cls.enterClassContext(servers.start("zookeeper"))
        cls.etcd = cls.enterClassContext(servers.start("etcd"))

    def there_and_back(self, first, second):
        first, second = first.new_url(), second.new_url()
        patient = "--max-pause", "60s"
        service.fill(first, 300)
        with service.Service(first, rate=100, locks=LOCKS) as running:
            service.migrate(first, second, *patient)
            self.call("--store", first, "put", "/since", "the first move")
            service.migrate(second, first, "--replace", *patient)
            findings = running.finish()
        self.assertEqual(service.faults(findings, 2, LOCKS), {})
        for url in (first, second):
            self.assertEqual(self.json("--store", url, "info")["url"], first)
        self.assertEqual(self.text("--store", first, "ls", "-R", "/data").count("/r"), 300)
        self.assertEqual(self.text("--store", first, "get", "/since"), "the first move")
        self.call("--store", second, "migrate", "retire")

    def test_zookeeper_to_oxia_and_back(self):
        self.there_and_back(self.zookeeper, self.server)

    def test_oxia_to_etcd_and_back(self):
        self.there_and_back(self.server, self.etcd)

    def test_etcd_to_zookeeper_and_back(self):
        self.there_and_back(self.etcd, self.zookeeper)

    def test_a_chain_goes_back_to_each_of_its_stores(self):
        folder = f"rocksdb:{self.folder}/db"
        home = self.url
        zookeeper = self.zookeeper.new_url()
        self.call("put", "/a/b", "0")
        numbers = []
        route = [(folder, False), (zookeeper, False), (folder, True), (self.url, True)]
        for step, (to, replace) in enumerate([*route, (zookeeper, True), (self.url, True)], 1):
            numbers.append(self.json("put", "/items/i", "", "--sequential")["path"])
            self.call("rm", numbers[-1])
            service.migrate(home, to, "--offline", *["--replace"] * replace)
            home = to
            self.call("put", "/a/b", str(step))
            self.assertEqual(self.text("--store", home, "get", "/a/b"), str(step))
        self.assertEqual(numbers, sorted(set(numbers)))
        for url in (folder, zookeeper):
            self.assertEqual(self.json("--store", url, "info")["url"], self.url)


class RealOxiaServiceTest(ServiceTest):
    kind = "oxia"


class NearlyFullSourceTest(CommandTest):
    def test_a_move_out_does_not_fill_an_etcd_that_others_use(self):
        etcd = self.enterContext(servers.start("etcd"))
        source = etcd.new_url()
        records = ({"path": f"/{number:05}", "value": "x"} for number in range(40_000))
        self.call("--store", source, "restore", stdin=made_up(*records))
        # This makes etcd commit, and so measure its file.
        etcd.etcdctl("endpoint", "hashkv")
        size = int(etcd.metric("etcd_mvcc_db_total_size_in_bytes"))
        etcd.kill()
        # The account of the move would take 640,000 bytes.
        etcd.set_option("quota_backend_bytes", size + 400_000)
        etcd.restart()
        report = self.json("--store", source, "migrate", "start", "--to", self.url)
        etcd.etcdctl("endpoint", "hashkv")
        etcd.etcdctl("put", "/theirs/later", stdin=b"x")
        self.assertIn("quota", str(report["notes"]))


class OldZooKeeperCase(ZooKeeperCase):
    """The first store is a ZooKeeper that outsiders use too, and the second is `serve`."""

    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.oxia = cls.enterClassContext(servers.start("serve"))

    def setUp(self):
        super().setUp()
        self.target = self.oxia.new_url()
        self.create("/a", b"old")
        self.create("/kafka", b"theirs")
        self.create("/kafka/secret", b"theirs", OTHER)

    def away(self, *words):
        self.call("migrate", "start", "--to", self.target, "--exclude", "/kafka", *words)

    def back(self, *words, verb="start", to=None, code=0):
        line = "--store", self.target, "migrate", verb, "--to", to or self.url, "--replace"
        return self.json(*line, *words, code=code)

    def refused(self):
        line = "--store", self.target, "migrate", "start", "--to", self.url, "--replace"
        return self.error(4, *line)

    def value(self, path):
        return self.admin.get(root_of(self.url) + path)[0]

    def slow_the_copy(self, numbers=900_000):
        """ZooKeeper takes long to count so far."""
        counter = {"path": "/ids", "value": "", "next_sequence": numbers}
        self.call("restore", stdin=made_up(counter))

    def start_back(self, *words):
        line = "--store", self.target, "migrate", "start", "--to", self.url, "--replace"
        return self.start(*line, "--session-timeout", "4s", *words)

    def is_copying(self):
        path = root_of(self.url) + "/.metastore/marker"
        marker = json.loads(self.admin.get(path)[0]) if self.admin.exists(path) else {}
        return marker.get("replacing", {}).get("contents") == "copy"


class OldZooKeeperTest(OldZooKeeperCase):
    def test_outsiders_keep_their_records_and_the_history_names_each_run(self):
        kafka = self.admin.get(root_of(self.url) + "/kafka/secret")
        began = datetime.datetime.now(datetime.UTC) - datetime.timedelta(seconds=1)
        self.away()
        self.admin.set(root_of(self.url) + "/a", b"late")
        self.assertIn("/a: an outsider", self.back(verb="plan", code=4)["obstacles"][0])
        self.assertIn('"/a": an outsider', self.refused())
        self.assertEqual(self.value("/a"), b"late")
        self.call("put", "/a", "late")
        self.back("--rehearse", "--reuse-target")
        self.assertEqual(self.json("info")["url"], self.target)
        for words in (["dump"], ["migrate", "retire"], ["tokens", "raise", "--above", "1"]):
            self.call(*words)
        self.assertEqual(self.json("doctor")["findings"], [])
        spelled = self.url.replace("127.0.0.1", "localhost")
        self.assertEqual(self.back(to=spelled)["excluded"], ["/kafka"])

        self.assertEqual(self.admin.get(root_of(self.url) + "/kafka/secret"), kafka)
        self.call("--store", self.target, "put", "/a", "home")
        self.assertEqual(self.value("/a"), b"home")
        history = self.json("migrate", "status")["history"]
        self.assertEqual(
            [(run["source"], run["phase"]) for run in history],
            [(self.url, "COMPLETED"), (self.target, "NOT_STARTED"), (self.target, "COMPLETED")],
        )
        times = [run[key] for run in history for key in ("started", "ended")]
        self.assertEqual(times, sorted(times))
        self.assertLess(began, datetime.datetime.fromisoformat(times[0]))
        self.assertRegex(history[0]["by"], rf"^{getpass.getuser()}, .*pid \d+ on ")
        self.assertIn(f"rehearsed, from {self.target}", self.text("migrate", "status"))

    def test_a_protected_record_keeps_its_list(self):
        owner = self.login("owner")
        self.create("/users", b"secret", OWNER)
        self.create("/users/gone", b"secret", OWNER)
        self.away("--drop-acls", *owner)
        self.call("put", "/users", "newer")
        self.call("rm", "/users/gone")
        self.assertIn("may not read", self.back(verb="plan", code=4)["blockers"][0])
        with open(owner[1], "a") as credentials:
            credentials.write("acl = world:anyone:cdrwa\n")
        self.back("--rehearse", "--reuse-target", *owner)
        self.back(*owner)
        tree = self.tree(self.url)
        self.assertEqual(tree["/users"], (b"newer", OWNER))
        self.assertEqual(tree["/a"], (b"old", OPEN_ACL_UNSAFE))
        self.assertNotIn("/users/gone", tree)

    def test_a_client_that_the_kept_lists_would_lock_out_blocks(self):
        admin = self.login("super")
        with open(admin[1], "a") as credentials:
            credentials.write("acl = world:anyone:cdrwa\n")
        self.create("/secret", b"old", OWNER)
        self.create("/readable", b"old", READABLE)
        self.create("/others", b"old", OTHER)
        self.away("--drop-acls", *admin)

        def client(*login):
            shell = self.start(*login, "--store", self.target, "--json", "shell")
            shell.send("put /secret newer")
            self.assertNotIn("error", shell.reply())
            return shell

        # It has no login for /others, which may well be another service's.
        owner = client(*self.login("owner"))
        for login in ((), self.login("stranger")):
            shell = client(*login)
            (blocker,) = self.back(*admin, verb="plan", code=4)["blockers"]
            self.assertIn(f"pid {shell.process.pid} ", blocker)
            line = "--store", self.target, "migrate", "start", "--to", self.url, "--replace"
            self.assertIn(f"pid {shell.process.pid} ", self.error(4, *line, *admin))
            self.assertEqual((self.value("/secret"), self.value("/readable")), (b"old", b"old"))
            shell.process.stdin.close()
            shell.wait()
        self.back(*admin)
        owner.send("put /secret home")
        self.assertNotIn("error", owner.reply())
        self.assertEqual(self.tree(self.url)["/secret"], (b"home", OWNER))

    def test_a_client_that_comes_during_the_copy_without_its_login_fails_the_move(self):
        owner = self.login("owner")
        with open(owner[1], "a") as credentials:
            credentials.write("acl = world:anyone:cdrwa\n")
        self.create("/secret", b"old", OWNER)
        self.away("--drop-acls", *owner)
        self.slow_the_copy(300_000)
        coordinator = self.start_back(*owner)
        wait_for(self.is_copying)
        holder = self.start("--store", self.target, "--json", "hold", "/lock", "x")
        holder.event("held")
        self.assertEqual(coordinator.wait(), 4)
        status = self.json("--store", self.target, "migrate", "status")
        self.assertEqual(status["phase"], "FAILED")
        self.assertIn(f"pid {holder.process.pid} ", status["reason"])

    def test_after_a_wipe_and_a_restore_the_refusal_names_a_route_that_works(self):
        self.admin.delete(root_of(self.url) + "/kafka", recursive=True)
        self.target = self.server.new_url()
        self.away()
        self.call("migrate", "seal")
        self.call("put", "/a", "newer")
        dump = self.dump()
        self.admin.delete(root_of(self.target), recursive=True)
        self.restore(dump)
        self.assertEqual(self.text("get", "/a"), "newer")
        self.assertRegex(self.refused(), "has been wiped or replaced.*without --replace")
        self.assertEqual(self.value("/a"), b"old")

        self.call("migrate", "seal", "--undo")
        self.admin.delete(root_of(self.url), recursive=True)
        self.call("--store", self.target, "migrate", "start", "--to", self.url)
        self.assertEqual(self.value("/a"), b"newer")
        for url in (self.url, self.target):
            self.assertEqual(self.json("--store", url, "info")["url"], self.url)

    def test_a_list_that_the_source_would_replace_by_an_open_one_blocks(self):
        admin = self.login("super")
        self.target = self.server.new_url()
        self.create("/first", b"secret", OWNER)
        self.create("/second", b"secret", OWNER)
        self.away(*admin)
        self.admin.set_acls(root_of(self.target) + "/first", OPEN_ACL_UNSAFE)
        (obstacle,) = self.back(*admin, verb="plan", code=4)["obstacles"]
        self.assertIn("/first: it is protected in the target", obstacle)
        self.admin.set_acls(root_of(self.target) + "/first", OTHER)
        self.back(*admin)
        tree = self.tree(self.url)
        self.assertEqual(
            (tree["/first"], tree["/second"]), ((b"secret", OTHER), (b"secret", OWNER))
        )

    def test_what_was_open_stays_open_under_a_coordinator_with_a_login(self):
        owner = self.login("owner")
        self.create("/secret", b"secret", OWNER)
        self.away("--drop-acls", *owner)
        self.call("put", "/new", "x")
        self.assertNotIn("has deleted", str(self.back(verb="plan", code=4)["notes"]))
        with open(owner[1], "a") as credentials:
            credentials.write("acl = auth::cdrwa\n")
        self.back("--rehearse", "--reuse-target", *owner)
        self.assertEqual(self.text("get", "/a"), "old")
        pages = root_of(self.url) + "/.metastore/way-back"
        logs = [name for name in self.admin.get_children(pages) if "-copied-" in name]
        self.assertTrue(logs)
        for name in logs:
            self.assertEqual(self.admin.get_acls(f"{pages}/{name}")[0], OWNER)
        self.back(*owner)
        self.assertEqual(self.text("get", "/a"), "old")
        tree = self.tree(self.url)
        self.assertEqual(tree["/a"], (b"old", OPEN_ACL_UNSAFE))
        self.assertEqual((tree["/secret"][1], tree["/new"][1]), (OWNER, OWNER))

    def test_a_new_record_below_a_protected_one_is_protected(self):
        owner = self.login("owner")
        self.create("/secrets", b"", OWNER)
        self.away("--drop-acls", *owner)
        self.call("put", "/secrets/new/a", "secret")
        self.call("put", "/new", "x")
        with open(owner[1], "a") as credentials:
            credentials.write("acl = world:anyone:cdrwa\n")
        self.back(*owner)
        tree = self.tree(self.url)
        self.assertEqual(tree["/secrets/new/a"], (b"secret", OWNER))
        self.assertEqual(tree["/new"], (b"x", OPEN_ACL_UNSAFE))

    def test_going_away_again_leaves_what_stayed(self):
        self.away()
        self.back()
        again = self.json("migrate", "start", "--to", self.target, "--replace")
        self.assertEqual(again["excluded"], ["/kafka"])
        self.error(3, "get", "/kafka")
        self.assertEqual(self.back()["excluded"], ["/kafka"])

    def test_the_outdated_value_of_the_root_is_replaced_but_not_an_outsiders(self):
        for by_outsider in (False, True):
            self.url, self.target = self.server.new_url(), self.server.new_url()
            self.create("/a")
            self.admin.set(root_of(self.url), b"old")
            self.call("--store", self.url, "migrate", "start", "--to", self.target)
            self.admin.set(root_of(self.target), b"new")
            if by_outsider:
                self.admin.set(root_of(self.url), b"theirs")
                self.assertIn("another value", self.refused())
            else:
                self.back()
            self.assertEqual(self.value(""), b"theirs" if by_outsider else b"new")

    def test_a_client_of_the_first_url_under_another_spelling_does_not_need_the_second(self):
        holder = self.start("--json", "hold", "/lock", "x")
        holder.event("held")
        self.away()
        self.back(to=self.url.replace("127.0.0.1", "localhost"))
        self.assertEqual(self.json("--store", self.target, "migrate", "retire")["clients"], [])

    def test_pulsars_data_is_refused(self):
        self.create("/pulsar")
        self.create("/pulsar/migration-coordinator")
        self.away()
        self.assertIn("brokers cannot follow", self.refused())
        self.assertEqual(self.value("/a"), b"old")


class SealedTest(OldZooKeeperCase):
    def is_sealed(self):
        outsider = KazooClient(self.server.address(), PATIENCE)
        outsider.start(PATIENCE)
        try:
            outsider.delete(outsider.create(root_of(self.url) + "/probe"))
            return False
        except NoAuthError:
            return True
        finally:
            outsider.stop()
            outsider.close()

    def start_a_long_copy(self):
        self.away()
        self.call("migrate", "seal")
        self.slow_the_copy()
        coordinator = self.start_back()
        wait_for(self.is_copying)
        return coordinator

    def test_a_seal_is_lifted_and_comes_back_unless_the_move_commits(self):
        self.away()
        self.call("migrate", "seal")
        self.assertIn("is sealed", self.back(verb="plan")["notes"][0])
        notes = self.back("--rehearse", "--reuse-target")["notes"]
        self.assertIn("the target is sealed again", notes)
        self.assertTrue(self.is_sealed())
        self.call("put", "/kafka/clash", "x")
        self.assertIn("sealed again", self.refused())
        self.assertTrue(self.json("migrate", "status")["sealed"])
        self.call("rm", "-r", "/kafka")
        self.back()
        self.assertFalse(self.json("migrate", "status")["sealed"])
        self.assertFalse(self.is_sealed())

    def test_ctrl_c_seals_it_again(self):
        self.assertEqual(self.start_a_long_copy().interrupt(), 4)
        self.assertTrue(self.is_sealed())

    def test_an_abort_right_after_a_death_in_the_copy_seals_it_again(self):
        self.start_a_long_copy().interrupt(signal.SIGKILL)
        self.assertIn(f"`migrate abort` on {self.target}", self.error(4, "migrate", "abort"))
        status = self.json("--store", self.target, "migrate", "abort")
        self.assertIn("sealed again", status["reason"])
        self.assertTrue(self.is_sealed())

    def test_an_abort_after_a_death_in_the_plan_seals_it_again(self):
        self.away()
        self.call("migrate", "seal")
        # The plan waits for this client's answer.
        holder = self.start("--json", "hold", "/lock", "x")
        holder.event("held")
        holder.process.send_signal(signal.SIGSTOP)
        self.addCleanup(holder.process.send_signal, signal.SIGCONT)
        coordinator = self.start_back()
        status = "--store", self.target, "migrate", "status"
        wait_for(lambda: self.json(*status)["waiting_for"])
        coordinator.interrupt(signal.SIGKILL)
        self.assertFalse(self.is_sealed())
        self.assertIn("has lifted the seal", self.json(*status)["reason"])
        self.call("--store", self.target, "migrate", "abort")
        self.assertTrue(self.is_sealed())
        self.assertNotIn("has lifted the seal", self.json(*status)["reason"])

    def test_a_seal_that_could_not_be_lifted_is_not_called_lost(self):
        self.away()
        self.call("migrate", "seal", *self.login("owner"))
        self.assertNotIn("not sealed", self.refused())
        self.assertEqual(self.json("--store", self.target, "migrate", "status")["reason"], "")


class ReleasedTest(OldZooKeeperCase):
    def old(self, url, *words):
        line = [released_command(), "--store", url, *words]
        done = subprocess.run(line, capture_output=True, text=True, timeout=PATIENCE)
        self.assertEqual(done.returncode, 0, done.stderr)
        return done.stdout

    def test_its_move_is_reversed_once_its_clients_have_stopped(self):
        self.admin.delete(root_of(self.url) + "/kafka", recursive=True)
        pipe = subprocess.PIPE
        line = [released_command(), "--store", self.url, "--json", "hold", "/lock", "old"]
        process = self.enterContext(subprocess.Popen(line, stdout=pipe, stderr=pipe, bufsize=0))
        self.addCleanup(process.kill)
        holder = Running(process)
        holder.event("held")
        self.old(self.url, "migrate", "start", "--to", self.target)
        self.call("restore", stdin=self.call("dump").stdout)
        self.assertRegex(self.refused(), f"pid {process.pid} .* of release 0.1.0")
        holder.interrupt()
        self.assertEqual(holder.reply()["event"], "released")

        self.back("--rehearse", "--reuse-target")
        self.assertEqual(self.old(self.url, "get", "/a"), "old")
        self.back()
        for url in (self.url, self.target):
            self.old(url, "put", "/a", url)
            self.assertEqual(self.value("/a"), url.encode())
            self.old(url, "migrate", "status")

    def test_its_abort_does_not_wipe_what_a_dead_coordinator_has_spared(self):
        self.away()
        self.slow_the_copy()
        coordinator = self.start_back()
        wait_for(self.is_copying)
        coordinator.interrupt(signal.SIGKILL)
        wait_for(lambda: not self.json("--store", self.target, "migrate", "status")["running"])
        self.old(self.target, "migrate", "abort")
        self.assertEqual(self.value("/kafka"), b"theirs")
        self.assertTrue(self.is_copying())
        self.assertEqual(self.old(self.url, "get", "/a"), "old")
        self.call("rm", "/ids")
        self.back()
        self.assertEqual(self.value("/kafka"), b"theirs")
