"""Oxia's own server, from $OXIA_BIN or the PATH.

One node with no settings for a cluster is `oxia standalone`. Settings:
  shards="4"           how many the namespace starts with
  cluster="true"       run a coordinator even for one node
  tls="server"         serve TLS; "mutual" also asks clients for a certificate
  tokens="true"        ask for a bearer token
Any other setting becomes an option: key_sorting="natural" gives --key-sorting=natural.

There is only the namespace "default", which new_url() empties.
"""

import base64
import json
import os
import re
import shutil
import subprocess
import time

from . import base

ISSUER = "https://issuer.invalid"
AUDIENCE = "metastore"


def program() -> str:
    named = os.environ.get("OXIA_BIN")
    if found := shutil.which(named or "oxia"):
        return os.path.abspath(found)
    if named:
        raise FileNotFoundError(f"$OXIA_BIN is {named}, which is no program")
    raise base.MissingProgram("Oxia is not installed: put oxia on the PATH, or set $OXIA_BIN")


def _run(*line: object, stdin: bytes = b"") -> bytes:
    words = list(map(str, line))
    done = subprocess.run(words, input=stdin, capture_output=True, check=False, timeout=90)
    if done.returncode != 0:
        raise RuntimeError(f"{words[:6]}: {(done.stdout + done.stderr).decode(errors='replace')}")
    return done.stdout


def _base64(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


class Server(base.Server):
    def __init__(self, nodes: int, settings: dict[str, str]) -> None:
        self.program = program()
        self.shards = int(settings.pop("shards", "4"))
        self.tls = settings.pop("tls", "")
        self.tokens = bool(settings.pop("tokens", ""))
        clustered = bool(settings.pop("cluster", "") or self.tls or self.tokens or nodes > 1)
        super().__init__(nodes, settings)
        self.coordinator = _Coordinator(self) if clustered else None
        self._used = False

    def command_line(self, node: int) -> list[str]:
        options = {
            "public_addr": self.address(node),
            "metrics_addr": self.address(node, "metrics"),
            "data_dir": "db",
            "wal_dir": "wal",
        }
        if self.coordinator:
            options["internal_addr"] = self.address(node, "internal")
        else:
            options["shards"] = str(self.shards)
        if self.tls:
            options |= {"tls_cert_file": self.pem("trusted"), "tls_key_file": self.key("trusted")}
        if self.tls == "mutual":
            options |= {"tls_client_auth": "true", "tls_trusted_ca_file": self.pem("trusted")}
        if self.tokens:
            issuer = {"allowedAudiences": AUDIENCE, "staticKeyFile": self.pem("issuer")}
            options["auth_provider_name"] = "oidc"
            options["auth_provider_params"] = json.dumps({"issuers": {ISSUER: issuer}})
        flags = [f"--{k.replace('_', '-')}={v}" for k, v in (options | self.settings).items()]
        return [self.program, "server" if self.coordinator else "standalone", *flags]

    def url(self, name: str) -> str:
        return f"oxia://{self.addresses()}/{name}"

    def new_url(self) -> str:
        if self._used:
            # Keys sort by their number of slashes, and no path has this many.
            self.client("delete-range", "--key-min= ", f"--key-max={'/' * 4096}")
        self._used = True
        return self.url("default")

    def start(self) -> None:
        super().start()
        if self.coordinator:
            self.coordinator.start()
            self.wait_until(self._settled, "the elections")

    def restart(self, node: int | None = None) -> None:
        super().restart(node)
        if self.coordinator and self._used and len(self._awake()) == self.nodes:
            self.wait_until(self._settled, "the nodes to rejoin")

    def stop(self) -> None:
        if self.coordinator:
            self.coordinator.stop()
        super().stop()

    def leads(self, node: int) -> bool:
        """Whether the node leads the lowest shard."""
        return self._settled() and min(self._leaders().items())[1] == self.front(node)

    def client(self, *words: object) -> str:
        """Runs Oxia's own client, and returns what it prints."""
        address = self.address(self._awake()[0])
        return _run(self.program, "client", "-a", address, *words).decode()

    def split(self) -> None:
        """Splits the lowest shard, and returns once that is under way."""
        assert self.coordinator
        lowest = min(self._leaders())
        command = ["shard", "split"] if self.is_recent() else ["split-shard"]
        address = self.coordinator.address()
        _run(self.program, "admin", *command, f"--admin-address={address}", f"--shard={lowest}")

    def shard_count(self) -> int:
        return len(self._leaders())

    def is_recent(self) -> bool:
        """Whether this is Oxia 0.17 or later, which renamed some options."""
        return b"--admin-addr" not in _run(self.program, "coordinator", "--help")

    def pem(self, name: str) -> str:
        """The file of a self-signed certificate. The server uses the one named "trusted"."""
        path = self.folder / f"{name}.pem"
        if not path.exists():
            # With RSA, the same key can sign tokens.
            request = f"req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN={name}".split()
            request += ["-addext", f"subjectAltName=IP:{base.HOST}"]
            _run("openssl", *request, "-out", path, "-keyout", f"{path}.key")
        return str(path)

    def key(self, name: str) -> str:
        return f"{self.pem(name)}.key"

    def token(self, signer: str, seconds: int) -> str:
        """A token that lasts this long. The server accepts those signed by "issuer"."""
        claims = {"iss": ISSUER, "aud": AUDIENCE, "sub": "test", "exp": int(time.time()) + seconds}
        signed = ".".join(_base64(json.dumps(part).encode()) for part in ({"alg": "RS256"}, claims))
        line = ["openssl", "dgst", "-sha256", "-sign", self.key(signer)]
        return f"{signed}.{_base64(_run(*line, stdin=signed.encode()))}"

    def _leaders(self) -> dict[int, str]:
        """The address that leads each shard; empty during its election."""
        if not self.coordinator:
            return dict.fromkeys(range(self.shards), self.front())
        status = self.coordinator.node_folder() / "status"
        # It is YAML from 0.17, and JSON before. Without punctuation they read alike.
        text = re.sub(r'[\s{},"]+', " ", status.read_text() if status.exists() else "")
        shard = r" (\d+) ?: status ?: ?(\w+) (?:term ?: ?\d+ )?leader ?:.*? public ?: (\S+)"
        return {
            int(number): address if state in ("1", "SteadyState") else ""
            for number, state, address in re.findall(shard, text)
        }

    def _settled(self) -> bool:
        leaders = self._leaders()
        awake = {self.front(node) for node in self._awake()}
        return len(leaders) >= self.shards and set(leaders.values()) <= awake


class _Coordinator(base.Server):
    """Elects the leaders of a cluster. Faults never hit it."""

    def __init__(self, cluster: Server) -> None:
        super().__init__(1, {})
        self.cluster = cluster

    def command_line(self, node: int) -> list[str]:
        cluster = self.cluster
        namespace = {
            "name": "default",
            "initialShardCount": cluster.shards,
            "replicationFactor": cluster.nodes,
        }
        servers = [
            {"public": cluster.front(each), "internal": cluster.front(each, "internal")}
            for each in range(cluster.nodes)
        ]
        config = self.node_folder() / "cluster.yaml"
        config.write_text(json.dumps({"namespaces": [namespace], "servers": servers}))
        return [
            cluster.program,
            "coordinator",
            f"--{'public' if cluster.is_recent() else 'admin'}-addr={self.address()}",
            f"--internal-addr={self.address(node, 'internal')}",
            f"--metrics-addr={self.address(node, 'metrics')}",
            "--metadata=file",
            "--file-clusters-status-path=status",
            "--cconfig=cluster.yaml",
        ]

    def url(self, name: str) -> str:
        return self.cluster.url(name)
