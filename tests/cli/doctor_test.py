"""doctor, on real servers that are set up with each fault."""

import os
import re
import signal
import struct
import zlib

from tests import harness as servers
from tests.cli.harness import CommandTest, wait_for
from tests.harness import zookeeper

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
