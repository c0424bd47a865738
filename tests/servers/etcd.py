"""etcd, alone or as a cluster.

The setting tls="server" serves TLS, and tls="mutual" also asks clients for a certificate. Any
other setting becomes an option: max_txn_ops="16" gives --max-txn-ops=16.
"""

import http.client
import subprocess

from . import base

ROOT_LOGIN = "root:root-password"


class Server(base.Server):
    def __init__(self, nodes: int, settings: dict[str, str]) -> None:
        self.tls = settings.pop("tls", "")
        self.passwords = False
        super().__init__(nodes, settings)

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
        return ["etcd", *(f"--{name.replace('_', '-')}={value}" for name, value in options.items())]

    def url(self, name: str) -> str:
        return f"etcd://{self.addresses()}/{name}"

    def serves(self, node: int) -> bool:
        return '"true"' in self._page(node, "/health") and super().serves(node)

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

    def add_user(self, name: str, password: str, access: str, prefix: str) -> None:
        """Gives the user a role of the same name, with `access` ("read" or "readwrite")."""
        self.etcdctl("user", "add", f"{name}:{password}")
        self.etcdctl("role", "add", name)
        self.etcdctl("role", "grant-permission", name, access, prefix, "--prefix")
        self.etcdctl("user", "grant-role", name, name)

    def change_password(self, name: str, password: str) -> None:
        self.etcdctl("user", "passwd", name, "--interactive=false", stdin=f"{password}\n".encode())

    def _endpoint(self, node: int) -> str:
        return f"{'https' if self.tls else 'http'}://{self.address(node)}"

    def _page(self, node: int, path: str) -> str:
        connection = http.client.HTTPConnection(self.address(node, "metrics"), timeout=5)
        try:
            connection.request("GET", path)
            return connection.getresponse().read().decode()
        finally:
            connection.close()
