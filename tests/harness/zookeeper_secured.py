"""ZooKeeper with TLS, SASL or both. Other settings are as in `zookeeper`.

  tls="server"    serve TLS on a port of its own, where URLs then lead; "mutual" also demands a
                  certificate. The plain port stays, and is the one that an ensemble lists.
  unified="true"  serve TLS on the plain port too
  sasl="gssapi"   demand a login, and run a KDC; with "digest-md5", "app" has the password "secret"

The servers' certificate is for 127.0.0.1 and localhost, and their principal is zookeeper/127.0.0.1.
"""

import socket
import subprocess
from pathlib import Path

from . import base, kerberos, zookeeper
from .capture import Capture, is_tls

SERVICE = f"zookeeper/{base.HOST}"
_AUTH = "org.apache.zookeeper.server.auth"


class Server(zookeeper.Server):
    def __init__(self, nodes: int, settings: dict[str, str]) -> None:
        self.tls = settings.pop("tls", "")
        self.sasl = settings.pop("sasl", "")
        self._unified = bool(settings.pop("unified", ""))
        self._purpose = "secure" if self.tls else "client"
        self._capture: Capture | None = None
        self.kdc = kerberos.Server(1, {}) if self.sasl == "gssapi" else None
        super().__init__(nodes, settings)

    def start(self) -> None:
        if self.kdc:
            self.kdc.start()
        super().start()

    def stop(self) -> None:
        if self._capture:
            self._capture.close()
        if self.kdc:
            self.kdc.stop()
        super().stop()

    def command_line(self, node: int) -> list[str]:
        java, *rest = super().command_line(node)
        return [java, *(f"-D{name}={value}" for name, value in self._properties().items()), *rest]

    def _configuration(self, node: int) -> dict[str, object]:
        lines = super()._configuration(node)
        if self.tls:
            lines["secureClientPortAddress"] = base.HOST
            lines["secureClientPort"] = self.port(node, "secure")
        return lines

    def _properties(self) -> dict[str, object]:
        # FIPS mode, the default since 3.9, forbids DIGEST-MD5.
        found: dict[str, object] = {"zookeeper.fips-mode": "false"}
        if self.tls:
            keys = self.folder / "keystore.pem"
            keys.write_text("".join(Path(f("server")).read_text() for f in (self.key, self.pem)))
            found |= {
                "zookeeper.serverCnxnFactory": "org.apache.zookeeper.server.NettyServerCnxnFactory",
                "zookeeper.client.portUnification": str(self._unified).lower(),
                "zookeeper.authProvider.x509": f"{_AUTH}.X509AuthenticationProvider",
                "zookeeper.ssl.keyStore.location": keys,
                "zookeeper.ssl.trustStore.location": self.authority("trusted"),
                "zookeeper.ssl.clientAuth": "need" if self.tls == "mutual" else "none",
            }
        if self.sasl:
            (self.folder / "jaas.conf").write_text(f"Server {{ {self._login_module()}; }};\n")
            found |= {
                "java.security.auth.login.config": self.folder / "jaas.conf",
                "zookeeper.authProvider.1": f"{_AUTH}.SASLAuthenticationProvider",
                "zookeeper.sessionRequireClientSASLAuth": "true",
            }
        if self.kdc:
            found["java.security.krb5.conf"] = self.kdc.configuration()
        return found

    def _login_module(self) -> str:
        if not self.kdc:
            return f'{_AUTH}.DigestLoginModule required user_app="secret"'
        return (
            "com.sun.security.auth.module.Krb5LoginModule required useKeyTab=true storeKey=true"
            f' isInitiator=false keyTab="{self.kdc.keytab(SERVICE)}" principal="{SERVICE}"'
        )

    def serves(self, node: int) -> bool:
        return super().serves(node) and self._listens(node)

    def _listens(self, node: int) -> bool:
        with socket.create_connection((base.HOST, self.port(node, self._purpose)), timeout=2):
            return True

    def addresses(self) -> str:
        return ",".join(self.address(node, self._purpose) for node in range(self.nodes))

    def credentials(self, user: str = "app", addresses: str = "") -> str:
        """A credentials file with all that the server demands of `user`."""
        keys: dict[str, str] = {}
        if self.tls:
            keys["ca_file"] = self.authority("trusted")
        if self.tls == "mutual":
            keys |= {"cert_file": self.pem(user), "key_file": self.key(user)}
        if self.kdc:
            keys["keytab_file"] = self.kdc.keytab(user)
        elif self.sasl:
            keys |= {"sasl": self.sasl, "username": user, "password": "secret"}
        addresses = addresses or self.addresses()
        path = self.folder / f"{user}@{addresses}.ini"
        path.write_text(f"[zk://{addresses}]\n" + "".join(f"{k} = {v}\n" for k, v in keys.items()))
        return str(path)

    def on_kdc(self, method: str, *arguments: object) -> object:
        return getattr(self.kdc, method)(*arguments)

    # Certificates. Each is made at its first use.

    def authority(self, name: str) -> str:
        """The file of an authority's certificate. The server trusts the one named "trusted"."""
        return self._certify(name)

    def pem(self, name: str, authority: str = "trusted") -> str:
        issuer = self.authority(authority)
        options = ["-CA", issuer, "-CAkey", f"{issuer}.key"]
        options += ["-addext", "basicConstraints=CA:FALSE"]
        options += ["-addext", f"subjectAltName=IP:{base.HOST},DNS:localhost"]
        return self._certify(name, *options)

    def key(self, name: str) -> str:
        return f"{self.pem(name)}.key"

    def expired_pem(self, name: str) -> str:
        """Another certificate for the same key, with its end in the past."""
        path, issuer = f"{self.pem(name)}.expired", self.authority("trusted")
        line = ["openssl", "req", "-new", "-key", self.key(name), "-subj", f"/CN={name}"]
        request = subprocess.run(line, check=True, capture_output=True).stdout
        line = ["openssl", "x509", "-req", "-days", "-1", "-CA", issuer, "-CAkey", f"{issuer}.key"]
        subprocess.run([*line, "-out", path], input=request, check=True, capture_output=True)
        return path

    def locked_key(self, name: str) -> str:
        """The key again, under a passphrase."""
        path = f"{self.key(name)}.locked"
        line = ["openssl", "pkey", "-aes128", "-passout", "pass:secret", "-out", path]
        subprocess.run([*line, "-in", self.key(name)], check=True, capture_output=True)
        return path

    def _certify(self, name: str, *options: str) -> str:
        path = self.folder / f"{name}.pem"
        if not path.exists():
            line = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
            files = ["-subj", f"/O=Example/CN={name}", "-out", str(path), "-keyout", f"{path}.key"]
            subprocess.run([*line.split(), *files, *options], check=True, capture_output=True)
        return str(path)

    # What passes between a client and the first node.

    def capture(self, purpose: str = "", host: str = base.HOST) -> str:
        """Starts a new capture, and gives the address that leads through it."""
        if self._capture:
            self._capture.close()
        self._capture = Capture(host, self.port(0, purpose or self._purpose))
        return self._capture.address

    def cut(self) -> None:
        assert self._capture
        self._capture.cut()

    def captured(self, text: str) -> int:
        """How many of the captured streams hold `text`."""
        return sum(text.encode() in stream for stream in self._streams())

    def captured_tls(self) -> int:
        return sum(map(is_tls, self._streams()))

    def captured_clear(self) -> int:
        return sum(not is_tls(stream) for stream in self._streams())

    def _streams(self) -> list[bytes]:
        assert self._capture
        return [bytes(stream) for stream in self._capture.streams if stream]
