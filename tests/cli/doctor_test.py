"""doctor, on real servers that are set up with each fault."""

import contextlib
import os
import re
import select
import signal
import socket
import socketserver
import struct
import subprocess
import threading
import zlib
from unittest import mock

from tests import harness as servers
from tests.cli.harness import PATIENCE, CommandTest, wait_for
from tests.harness import base, zookeeper
from tests.migration.released_test import released_command

JAVA = "-XX:TieredStopAtLevel=1"


class DoctorTest(CommandTest):
    kind = None

    def use(self, kind, nodes=1, **settings):
        server = self.enterContext(servers.start(kind, nodes, **settings))
        self.url = server.url("store")
        return server

    def expect(self, *checks, options=()):
        """Gives the problems of the findings, which must be of exactly these checks."""
        findings = self.json("doctor", *options, code=4 if checks else 0)["findings"]
        self.assertEqual(sorted(each["check"] for each in findings), sorted(checks), findings)
        self.assertTrue(all(each["remedy"] for each in findings))
        return "\n".join(each["problem"] for each in findings)

    def work(self):
        self.call("shell", stdin=b"put /a/b 1\nput /q/n- 2 --sequential\n")
        self.call("lock", "/l", "--", "true")
        self.start("hold", "/h", "me").line()

    def release(self):
        return tuple(map(int, self.json("info")["server_version"].split(".")))


class AnyStoreTest(DoctorTest):
    def test_a_healthy_store_has_no_findings_and_is_left_untouched(self):
        self.use("serve")
        self.assertEqual(self.text("doctor"), "no findings\n")
        self.assertEqual(self.text("ls", "/.metastore"), "")
        self.work()
        self.expect()
        self.call("tokens", "raise", "--above", str(900 << 53))
        self.expect("epochs")
        self.assertIn("--token", self.error(2, "doctor", "--token", "many"))


class ZooKeeperTest(DoctorTest):
    def test_a_standalone_server(self):
        server = self.use("zookeeper_admin")
        self.work()
        self.assertEqual(self.json("doctor"), {"findings": [], "unchecked": []})

        server.set_quota("/store/jobs", "count=-1,bytes=-1=;byteHardLimit=-1;countHardLimit=5")
        self.expect()
        self.call("shell", stdin=b"put /jobs/1 x\nput /jobs/2 x\nput /jobs/3 x\n")
        server.set_acl("/store/a/b", "owner:rwcda")
        other = self.enterContext(servers.reserve_port())
        other.listen()
        other.setblocking(False)
        server.list_members(f"127.0.0.1:{other.getsockname()[1]}")
        problems = self.expect("quota", "unreadable_records", "stale_ensemble")
        self.assertIn("/store/jobs", problems)
        self.assertIn("/a/b", problems)
        self.assertRaises(BlockingIOError, other.accept)

        server.age("/old", 0, 2_000_000_000, zxid=900_000 << 32)
        self.url = f"zk://{server.address()}"
        self.assertIn("/old", self.expect("sequence", "revisions"))

        with server._super_user() as client:
            creations = [
                client.create_async(f"/{number:03}{'x' * 3000}", ephemeral=True)
                for number in range(300)
            ]
            for creation in creations:
                creation.get()
            self.expect("sequence", "revisions", "large_session")

    def test_an_ensemble(self):
        server = self.use("zookeeper", 3)
        self.work()
        old = ["release"] if self.release() < (3, 9, 4) else []
        # The other servers are found through the first.
        self.url = f"zk://{server.address()}/store"
        self.expect(*old)

        node = max({1, 2} - {server.leader()})
        server.kill(node)
        self.assertIn(f"server {node + 1}", self.expect(*old, "server_down"))
        with (server.node_folder(node) / "zoo.cfg").open("a") as settings:
            settings.write("maxSessionTimeout=7000\n")
            settings.write(
                "watchManagerName=org.apache.zookeeper.server.watch.WatchManagerOptimized\n"
            )
        server.restart(node)
        problems = self.expect(*old, "timeout_limits", "watches")
        self.assertIn(f"7s at {server.address(node)}", problems)
        self.assertIn(f"{server.address(node)} has no", problems)

    def test_an_ensemble_whose_servers_differ_and_keep_sessions_local(self):
        near_the_end = f"{JAVA} -Dzookeeper.testingonly.initialZxid=4000000000"
        settings = {"localSessionsEnabled": "true", "java": near_the_end}
        server = self.enterContext(zookeeper.Server(2, settings))
        # Snapshots of one zxid, so that neither server is brought up to date.
        for node, znodes in enumerate(
            [{"/a": b"new", "/b": b"", "/c": b""}, {"/a": b"old", "/c": b""}]
        ):
            folder = server.node_folder(node) / "version-2"
            folder.mkdir()
            (folder / "snapshot.100000001").write_bytes(snapshot(znodes))
        server.start()
        self.url = f"zk://{server.addresses()}"
        old = ["release"] if self.release() < (3, 9, 4) else []
        differ = ["replicas_differ"] * 2
        problems = self.expect(*old, *differ, "local_sessions", "forced_election")
        self.assertEqual(sorted(re.findall(r'differ at "(.*?)"', problems)), ["/a", "/b"])


class ZooKeeperHistoryTest(DoctorTest):
    def test_a_running_client_tells_that_the_store_was_wiped(self):
        server = self.use("zookeeper_admin")
        service = self.start("--json", "--session-timeout", "3s", "shell")
        service.send("put /a 1")
        service.reply()
        server.wipe()
        wait_for(lambda: self.text("ls", "/.metastore/members"))
        service.send("put /a 2")
        service.reply()
        self.assertIn(f"pid {service.process.pid}", self.expect("went_back"))
        remedy = self.json("doctor", code=4)["findings"][0]["remedy"]
        self.call(*remedy.split("`")[1].split()[1:])
        self.expect()

    def test_a_raise_that_only_the_first_release_waits_for(self):
        server = self.use("zookeeper_admin")
        line = [released_command(), "--store", self.url, "hold", "/h", "me"]
        old = self.enterContext(subprocess.Popen(line, stdout=subprocess.PIPE))
        self.addCleanup(old.kill)
        old.stdout.readline()
        old.send_signal(signal.SIGSTOP)
        raise_tokens = ["tokens", "raise", "--above", str(5 << 53), "--session-timeout", "2s"]
        raising = self.start(*raise_tokens)
        with server._super_user() as client:
            marker = "/store/.metastore/marker"
            wait_for(lambda: client.exists(marker) and b"proposed" in client.get(marker)[0])
            raising.process.kill()
            old.send_signal(signal.SIGCONT)
            wait_for(lambda: len(client.get_children("/store/.metastore/members")) == 1)
        self.assertIn("raise", self.expect("stuck_move"))
        self.call(*raise_tokens)
        self.expect()

    def test_a_sealed_root_inside_is_no_fault(self):
        server = self.use("zookeeper_admin")
        self.call("put", "/a", "1")
        self.call("migrate", "start", "--to", server.url("new"))
        file = self.folder / "credentials"
        file.write_text(f"[{self.url}]\nusername = operator\npassword = secret\n")
        self.call("--credentials", str(file), "migrate", "seal")
        self.url = f"zk://{server.address()}"
        self.expect()

    def test_a_server_that_says_it_is_clickhouse_keeper(self):
        """A real ZooKeeper plays it, behind a relay that changes its reply to "srvr"."""
        server = self.use("zookeeper")

        class Relay(socketserver.BaseRequestHandler):
            def handle(self):
                with socket.create_connection((base.HOST, server.port())) as behind:
                    other = {self.request: behind, behind: self.request}
                    with contextlib.suppress(OSError):
                        while ready := select.select(list(other), [], [], PATIENCE)[0]:
                            if not (data := ready[0].recv(65536)):
                                break
                            keeper = b"ClickHouse Keeper version: v"
                            other[ready[0]].sendall(data.replace(b"Zookeeper version: ", keeper))

        relay = self.enterContext(socketserver.ThreadingTCPServer((base.HOST, 0), Relay))
        threading.Thread(target=relay.serve_forever).start()
        self.addCleanup(relay.shutdown)
        self.url = f"zk://{base.HOST}:{relay.server_address[1]}/store"
        self.assertIn("never resumes", self.expect("keeper"))


class SecuredZooKeeperTest(DoctorTest):
    def call(self, *words, **how):
        return super().call("--credentials", self.credentials, *words, **how)

    def spawn(self, *words, **streams):
        return super().spawn("--credentials", self.credentials, *words, **streams)

    def check(self, nodes=1, **settings):
        server = self.use("zookeeper_secured", nodes, **settings)
        self.credentials = server.credentials()
        if server.kdc:
            self.enterContext(mock.patch.dict(os.environ, KRB5_CONFIG=server.kdc.configuration()))
        self.work()
        old = ["release"] if nodes > 1 and self.release() < (3, 9, 4) else []
        self.expect(*old)
        self.assertEqual(self.json("doctor", code=4 if old else 0)["unchecked"], [])
        return server, old

    def test_over_tls(self):
        server, _ = self.check(tls="server")
        self.credentials = server.credentials("app", server.address())
        self.url = f"zk://{server.address()}/store"
        self.assertIn("has no TLS", self.error(1, "doctor"))

    def test_under_a_sasl_password(self):
        self.check(sasl="digest-md5")

    def test_an_ensemble_under_mutual_tls_and_kerberos(self):
        server, old = self.check(3, tls="mutual", sasl="gssapi")
        server.kill(max({1, 2} - {server.leader()}))
        self.expect(*old, "server_down")


def snapshot(znodes):
    def counted(data):
        return struct.pack(">i", len(data)) + data

    system = dict.fromkeys(["", "/zookeeper", "/zookeeper/quota", "/zookeeper/config"], b"")
    data = b"ZKSN" + struct.pack(">iqii", 2, -1, 0, 0)
    for path, value in (system | znodes).items():
        stat = struct.pack(">4qIIiqq", 1, 1, 1, 1, 0, 0, 0, 0, 1)
        data += counted(path.encode()) + counted(value) + struct.pack(">q", -1) + stat
    data += counted(b"/")
    return data + struct.pack(">q", zlib.adler32(data)) + counted(b"/")


class EtcdTest(DoctorTest):
    def test_a_cluster(self):
        server = self.use("etcd", 3)
        self.call("put", "/a/marked", "the-right-value")
        self.work()
        self.assertEqual(self.json("doctor"), {"findings": [], "unchecked": []})
        alone = f"etcd://{server.address()}/store"
        self.assertEqual(len(self.json("doctor", "--store", alone)["unchecked"]), 2)

        node = min({0, 1} - {server.leader()})
        os.kill(server.pid(node), signal.SIGTERM)
        os.waitid(os.P_PID, server.pid(node), os.WEXITED | os.WNOWAIT)
        server.kill(node)
        self.assertIn(server.address(node), self.expect("server_down"))
        file = server.node_folder(node) / "data/member/snap/db"
        file.write_bytes(file.read_bytes().replace(b"the-right-value", b"the-wrong-value"))
        server.restart(node)
        self.expect("replicas_differ")

    def test_a_member_that_fills_up(self):
        server = self.use("etcd", quota_backend_bytes="3000000")
        self.expect()

        def fill_until(size):
            for _ in range(100):
                if server.metric("etcd_mvcc_db_total_size_in_bytes") > size:
                    return
                server.etcdctl("put", "/store/a", stdin=b"x" * 100_000)
                server.etcdctl("endpoint", "hashkv")

        fill_until(2_400_000)
        self.assertIn("3,000,000", self.expect("quota"))
        self.assertRaisesRegex(RuntimeError, "space exceeded", fill_until, 9_000_000)
        self.assertIn("is over", self.expect("quota"))

    def test_a_member_that_went_back_or_far_ahead(self):
        server = self.use("etcd")
        server.kill()
        server.back_up()
        server.restart()
        hold = self.start("hold", "/h", "me", "--json")
        token = ["--token", str(hold.reply()["token"])]
        self.expect(options=token)
        hold.interrupt()
        server.kill()
        server.restore()
        server.restart()
        self.expect("went_back", options=token)
        self.call("tokens", "raise", "--above", token[1])
        self.expect(options=token)
        server.bump_revision(2**52 - 2**40)
        self.expect("revisions")

    def test_a_proxy(self):
        server = self.use("etcd", proxy="grpc")
        self.assertIn(server.addresses(), self.expect("proxy"))

    def test_a_crowded_lease_matters_with_passwords_on_a_current_release(self):
        server = self.use("etcd", max_txn_ops="1000")
        lease = server.etcdctl("lease", "grant", 600).split()[1].decode()
        puts = "".join(f"put /store/e/{number} x --lease={lease}\n" for number in range(1000))
        server.etcdctl("txn", "--interactive=false", stdin=f"\n{puts}\n\n".encode())
        self.expect()
        affected = ["crowded_lease"] if self.release() >= (3, 6, 11) else []
        server.add_user("app", "pw", "readwrite", "/store/")
        server.require_passwords()
        file = self.folder / "credentials"
        file.write_text(f"[etcd://{server.address()}]\nusername = app\npassword = pw\n")
        self.expect(*affected, options=["--credentials", str(file)])

    def test_a_role_that_lacks_the_parent_of_sequential_puts(self):
        server = self.use("etcd")
        server.add_user("app", "pw", "read", "/store/")
        grant = ["role", "grant-permission", "app", "readwrite"]
        for prefix in ("/store/.metastore/", "/store/jobs/", "/store/whole"):
            server.etcdctl(*grant, prefix, "--prefix")
        server.require_passwords()
        file = self.folder / "credentials"
        file.write_text(f"[etcd://{server.address()}]\nusername = app\npassword = pw\n")
        login = ["--credentials", str(file)]
        self.call(*login, "put", "/whole/n-", "1", "--sequential")
        self.expect(options=login)
        self.call(*login, "put", "/jobs/0", "1")
        self.call(*login, "put", "/jobs/n-", "1", "--sequential")
        self.assertIn('"/store/jobs"', self.expect("role", options=login))
        self.assertEqual(self.text(*login, "get", "/jobs/0"), "1")
        self.assertEqual(self.text(*login, "get", "/whole"), "")
        server.etcdctl(*grant, "/store/jobs")
        self.expect(options=login)

    def test_a_stuck_move_and_damaged_records(self):
        source = self.use("etcd")
        target = self.enterContext(servers.start("serve")).new_url()
        self.call("put", "/a", "1")
        # The coordinator waits for this client, and is killed meanwhile.
        hold = self.start("hold", "/h", "me")
        hold.line()
        os.kill(hold.process.pid, signal.SIGSTOP)
        move = self.start("migrate", "start", "--to", target, "--session-timeout", "2s")
        wait_for(lambda: self.json("migrate", "status")["waiting_for"])
        self.expect()
        move.process.kill()
        wait_for(lambda: not self.json("migrate", "status")["running"])
        self.assertIn(target, self.expect("stuck_move"))
        self.call("migrate", "abort")
        self.expect()

        source.etcdctl("put", "/store/.metastore/identity", "{")
        source.etcdctl("put", "/store/.metastore/marker", "[]")
        problems = self.expect("damaged_record", "damaged_record")
        self.assertIn("/.metastore/identity", problems)
        self.assertIn("/.metastore/marker", problems)
