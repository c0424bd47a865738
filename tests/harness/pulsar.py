"""A Pulsar broker and a bookie. $PULSAR_BROKER_CLASSPATH holds what examples/pulsar/pom.xml needs.

The setting store="zk://..." names their metadata store. Any other becomes a line of broker.conf.
"""

import http.client
import os
import subprocess

from . import base
from .java import MISSING, recent_java

_OPENED = {
    "java.base": "java.io java.nio java.util.zip sun.net sun.nio.ch jdk.internal.misc"
    " jdk.internal.platform",
    "java.management": "sun.management",
    "jdk.management": "com.sun.management.internal",
}
_DRIVER = "org.apache.pulsar.metadata.bookkeeper.PulsarMetadata{}Driver"


def java(*words: str) -> list[str]:
    """The command line of a Java that has Pulsar's jars, and starts quickly."""
    program, class_path = recent_java(), os.environ.get("PULSAR_BROKER_CLASSPATH")
    if not program:
        raise base.MissingProgram(MISSING)
    if not class_path:
        raise base.MissingProgram("$PULSAR_BROKER_CLASSPATH is not set; ./dev demo pulsar sets it")
    line = [program, "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-XX:-UsePerfData"]
    line += ["-Xmx512m", "-XX:MaxDirectMemorySize=256m", "-Djava.net.preferIPv4Stack=true"]
    for module, packages in _OPENED.items():
        line += [f"--add-opens={module}/{package}=ALL-UNNAMED" for package in packages.split()]
    for role in ("Client", "Bookie"):
        line.append(f"-Dbookkeeper.metadata.{role.lower()}.drivers={_DRIVER.format(role)}")
    line += ["--enable-native-access=ALL-UNNAMED"]
    return [*line, "-Dio.netty.tryReflectionSetAccessible=true", "-cp", class_path, *words]


class _Program(base.Server):
    """One of Pulsar's servers, which takes its store's URL from `store` at each start."""

    start_seconds = 240

    def __init__(self, store: str, settings: dict[str, str]) -> None:
        super().__init__(1, settings)
        self.store = store

    def url(self, name: str = "") -> str:
        return f"pulsar://{self.address()}"

    def shut_down(self) -> None:
        """Stops it as an operator would."""
        process = self._processes[0]
        process.terminate()
        process.wait(self.start_seconds)
        self.kill()

    def _pulsar_url(self) -> str:
        return self.store.replace("zk://", "zk:")

    def _run(self, main: str, lines: dict[str, object]) -> list[str]:
        file = self.node_folder() / "server.conf"
        file.write_text("".join(f"{name}={value}\n" for name, value in lines.items()))
        return java(main, "-c", str(file))


class _Bookie(_Program):
    def command_line(self, node: int) -> list[str]:
        lines = {
            "metadataServiceUri": f"metadata-store:{self._pulsar_url()}",
            "advertisedAddress": base.HOST,
            "bookiePort": self.port(),
            "listeningInterface": "lo",
            "allowLoopback": "true",
            "httpServerEnabled": "false",
            "journalDirectories": "journal",
            "ledgerDirectories": "ledgers",
            "journalPreAllocSizeMB": 1,
            # A developer's disk is often nearly full.
            "diskUsageThreshold": 0.999,
            "diskUsageWarnThreshold": 0.998,
            "diskUsageLwmThreshold": 0.998,
        }
        return self._run("org.apache.bookkeeper.server.Main", lines)


class Server(_Program):
    def __init__(self, nodes: int, settings: dict[str, str]) -> None:
        java()
        super().__init__(settings.pop("store"), settings)
        self.bookie = _Bookie(self.store, {})

    def admin_url(self) -> str:
        return f"http://{self.address(0, 'admin')}"

    def command_line(self, node: int) -> list[str]:
        lines = {
            "clusterName": "demo",
            "metadataStoreUrl": self._pulsar_url(),
            "configurationMetadataStoreUrl": self._pulsar_url(),
            "bindAddress": base.HOST,
            "advertisedAddress": base.HOST,
            "brokerServicePort": self.port(),
            "webServicePort": self.port(0, "admin"),
            "managedLedgerDefaultEnsembleSize": 1,
            "managedLedgerDefaultWriteQuorum": 1,
            "managedLedgerDefaultAckQuorum": 1,
            "managedLedgerCacheSizeMB": 16,
        }
        return self._run("org.apache.pulsar.PulsarBrokerStarter", lines | self.settings)

    def serves(self, node: int) -> bool:
        connection = http.client.HTTPConnection(self.address(0, "admin"), timeout=10)
        try:
            connection.request("GET", "/admin/v2/brokers/ready")
            return connection.getresponse().status == http.HTTPStatus.OK
        finally:
            connection.close()

    def start(self) -> None:
        line = java("org.apache.pulsar.PulsarClusterMetadataSetup", "--cluster=demo")
        line += [f"--{kind}metadata-store={self._pulsar_url()}" for kind in ("", "configuration-")]
        line += [f"--broker-service-url={self.url()}", f"--web-service-url={self.admin_url()}"]
        line += ["--initial-num-transaction-coordinators=1"]
        done = subprocess.run(
            line, cwd=self.folder, capture_output=True, text=True, timeout=self.start_seconds
        )
        if done.returncode != 0:
            raise RuntimeError(f"cannot set the cluster up:\n{done.stdout}{done.stderr}")
        self.bookie.start()
        super().start()

    def redeploy(self, store: str) -> None:
        """Restarts the bookie and the broker with another URL."""
        self.shut_down()
        self.bookie.shut_down()
        self.store = self.bookie.store = store
        self.bookie.restart()
        self.restart()

    def stop(self) -> None:
        super().stop()
        self.bookie.stop()
