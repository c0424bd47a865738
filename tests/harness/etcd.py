"""etcd, alone or as a cluster.

The setting tls="server" serves TLS, and tls="mutual" also asks clients for a certificate. With
proxy="grpc", URLs lead to etcd's own proxy, which faults leave alone. Any other setting becomes an
option: max_txn_ops="16" gives --max-txn-ops=16. $ETCD_BIN names another program than Debian's.
"""

import http.client
import json
import os
import shutil
import socket
import subprocess

from . import base

ROOT_LOGIN = "root:root-password"


class Server(base.Server):
    def __init__(self, nodes: int, settings: dict[str, str]) -> None:
        self.tls = settings.pop("tls", "")
        self.proxied = settings.pop("proxy", "") == "grpc"
        self.program = os.environ.get("ETCD_BIN", "etcd")
        self.passwords = False
        self._client_port = "client"
        self._proxy: subprocess.Popen[bytes] | None = None
        super().__init__(nodes, settings)

    def start(self) -> None:
        super().start()
        if self.proxied:
            self._start_proxy()

    def stop(self) -> None:
        if self._proxy:
            self._proxy.kill()
            self._proxy.wait()
        super().stop()

    def addresses(self) -> str:
        return self.address(0, "proxy") if self.proxied else super().addresses()

    def command_line(self, node: int) -> list[str]:
        peers = [f"http://{self.front(each, 'peer')}" for each in range(self.nodes)]
        options = {
            "name": f"n{node}",
            "data_dir": "data",
            "listen_client_urls": self._endpoint(node),
            "advertise_client_urls": self._endpoint(node),
            "listen_metrics_urls": f"http://{self.address(node, 'metrics')}",
            "listen_peer_urls": f"http://{self.address(node, 'peer')}",
            "initial_advertise_peer_urls": peers[node],
            "initial_cluster": ",".join(f"n{each}={url}" for each, url in enumerate(peers)),
            "bcrypt_cost": "4",
        }
        if self.nodes == 1:
            # A lone member still waits out an election at each start.
            options |= {"heartbeat_interval": "20", "election_timeout": "200"}
        if self.tls:
            options |= {"cert_file": self.pem("trusted"), "key_file": self.key("trusted")}
        if self.tls == "mutual":
            options |= {"client_cert_auth": "true", "trusted_ca_file": self.pem("trusted")}
        options |= self.settings
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
        return [self.program, *flags]

    def url(self, name: str) -> str:
        return f"etcd://{self.addresses()}/{name}"

    def serves(self, node: int) -> bool:
        # A member with an alarm is unhealthy, and serves all the same.
        healthy = '"true"' in self._page(node, "/health") or self._may_be_full(node)
        with socket.create_connection((base.HOST, self.port(node, self._client_port)), timeout=2):
            return healthy

    def leads(self, node: int) -> bool:
        return self.metric("etcd_server_is_leader", node) == 1

    def metric(self, name: str, node: int = 0) -> int:
        for line in self._page(node, "/metrics").splitlines():
            if line.startswith(f"{name} "):
                return int(float(line.split()[1]))
        raise OSError(f"etcd reports no {name}")

    def pem(self, name: str) -> str:
        """The file of a self-signed certificate. The server uses the one named "trusted"."""
        path = self.folder / f"{name}.pem"
        if not path.exists():
            line = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
            subject = ["-subj", f"/CN={name}", "-addext", f"subjectAltName=IP:{base.HOST}"]
            files = ["-out", str(path), "-keyout", f"{path}.key"]
            subprocess.run([*line.split(), *subject, *files], check=True, capture_output=True)
        return str(path)

    def key(self, name: str) -> str:
        return f"{self.pem(name)}.key"

    def etcdctl(self, *words: object, stdin: bytes = b"") -> bytes:
        """Runs etcd's own client as the administrator, and returns what it prints."""
        endpoints = ",".join(self._endpoint(node) for node in self._awake())
        line = [
            "etcdctl",
            f"--endpoints={endpoints}",
            "--dial-timeout=60s",
            "--command-timeout=60s",
        ]
        if self.tls:
            pem = self.pem("trusted")
            line += [f"--cacert={pem}", f"--cert={pem}", f"--key={self.key('trusted')}"]
        if self.passwords:
            line.append(f"--user={ROOT_LOGIN}")
        done = subprocess.run(
            [*line, *map(str, words)], input=stdin, capture_output=True, check=False
        )
        if done.returncode != 0:
            raise RuntimeError(f"etcdctl {words}: {done.stderr.decode(errors='replace')}")
        return done.stdout

    def require_passwords(self) -> None:
        self.etcdctl("user", "add", ROOT_LOGIN)
        self.etcdctl("auth", "enable")
        self.passwords = True

    def allow_anyone(self) -> None:
        self.etcdctl("auth", "disable")
        self.passwords = False

    def add_user(self, name: str, password: str, access: str, prefix: str) -> None:
        """Gives the user a role of the same name, with `access` ("read" or "readwrite")."""
        self.etcdctl("user", "add", f"{name}:{password}")
        self.etcdctl("role", "add", name)
        self.etcdctl("role", "grant-permission", name, access, prefix, "--prefix")
        self.etcdctl("user", "grant-role", name, name)

    def change_password(self, name: str, password: str) -> None:
        self.etcdctl("user", "passwd", name, "--interactive=false", stdin=f"{password}\n".encode())

    def put_hex(self, key: str) -> None:
        """Puts "v" at a key that no line of text can carry, given as "0x" and its bytes."""
        self.etcdctl("put", os.fsdecode(bytes.fromhex(key.removeprefix("0x"))), "v")

    def count_leases(self) -> int:
        return len(self.etcdctl("lease", "list").splitlines()) - 1

    def set_option(self, name: str, value: object) -> None:
        """Takes effect at the next restart."""
        self.settings[name] = str(value)

    def serve_at(self, purpose: str) -> None:
        """From the next restart, clients are served on the port for `purpose`."""
        self._client_port = purpose

    def back_up(self) -> None:
        """Copies the files of a lone member, leases and all. It must not be running."""
        shutil.copytree(self.node_folder() / "data", self.folder / "backup")

    def wipe(self) -> None:
        shutil.rmtree(self.node_folder() / "data")

    def restore(self) -> None:
        self.wipe()
        shutil.copytree(self.folder / "backup", self.node_folder() / "data")

    def bump_revision(self, revision: int) -> None:
        """Restarts a lone member at this revision, as a restore with --bump-revision leaves it.

        Debian's etcdctl cannot do that. etcd starts no lower than its last compaction, so this
        compacts, and then raises the revision of the compaction in the database file.
        """
        now = json.loads(self.etcdctl("get", "/", "-w", "json"))["header"]["revision"]
        self.etcdctl("compaction", "--physical", now)
        self._processes[0].terminate()
        self._processes[0].wait()
        self.kill()
        file = self.node_folder() / "data/member/snap/db"
        old, new = (b"CompactRev" + each.to_bytes(8, "big") for each in (now, revision))
        file.write_bytes(file.read_bytes().replace(old, new))
        self.restart()

    def _may_be_full(self, node: int) -> bool:
        return (
            "quota_backend_bytes" in self.settings
            and self.metric("etcd_server_has_leader", node) == 1
        )

    def _start_proxy(self) -> None:
        line = ["setpriv", "--pdeathsig", "KILL", self.program, "grpc-proxy", "start"]
        line += [f"--endpoints={super().addresses()}", f"--listen-addr={self.addresses()}"]
        line += [f"--advertise-client-url={self.addresses()}", "--data-dir=proxy"]
        with (self.folder / "proxy.log").open("ab") as log:
            self._proxy = subprocess.Popen(
                line, cwd=self.folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

        def listens() -> bool:
            with socket.socket() as probe:
                return probe.connect_ex((base.HOST, self.port(0, "proxy"))) == 0

        self.wait_until(listens, "the proxy")

    def _endpoint(self, node: int) -> str:
        return f"{'https' if self.tls else 'http'}://{self.address(node, self._client_port)}"

    def _page(self, node: int, path: str) -> str:
        connection = http.client.HTTPConnection(self.address(node, "metrics"), timeout=5)
        try:
            connection.request("GET", path)
            return connection.getresponse().read().decode()
        finally:
            connection.close()
