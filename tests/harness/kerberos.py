"""MIT's KDC, with one realm. A client finds it by $KRB5_CONFIG, set to `configuration()`."""

import subprocess

from . import base

REALM = "METASTORE.TEST"


class Server(base.Server):
    def start(self) -> None:
        (self.folder / "krb5.conf").write_text(
            f"""[libdefaults]
            default_realm = {REALM}
            default_ccache_name = FILE:{self.folder}/tickets
            dns_canonicalize_hostname = false
            dns_lookup_kdc = false
            dns_lookup_realm = false
            rdns = false
            qualify_shortname = ""
            udp_preference_limit = 1
            [kdcdefaults]
            kdc_listen = {self.address()}
            kdc_tcp_listen = {self.address()}
            [realms]
            {REALM} = {{
                kdc = {self.address()}
                database_name = {self.folder}/principals
                key_stash_file = {self.folder}/stash
            }}
            [logging]
            default = STDERR
            """.replace("            ", "")
        )
        self._run("/usr/sbin/kdb5_util", "create", "-s", "-P", "master")
        super().start()

    def command_line(self, node: int) -> list[str]:
        return [*self._environment(), "/usr/sbin/krb5kdc", "-n"]

    def url(self, name: str) -> str:
        raise NotImplementedError("a KDC holds no store")

    def configuration(self) -> str:
        return str(self.folder / "krb5.conf")

    def keytab(self, principal: str) -> str:
        """The file with the principal's keys. The first call adds the principal."""
        path = self.folder / f"{principal.replace('/', '_')}.keytab"
        if not path.exists():
            self.administer("addprinc", "-randkey", "+requires_preauth", principal)
            self.administer("ktadd", "-k", str(path), principal)
        return str(path)

    def rekey(self, principal: str) -> None:
        """Gives the principal new keys, and replaces its keytab."""
        fresh = self.folder / "fresh.keytab"
        self.administer("ktadd", "-k", str(fresh), principal)
        fresh.replace(self.keytab(principal))

    def kinit(self, principal: str) -> None:
        """Fills the default ticket cache."""
        self._run("kinit", "-k", "-t", self.keytab(principal), principal)

    def logins(self, principal: str) -> int:
        """How many ticket-granting tickets the principal has been given."""
        issued = (line for line in self.log().splitlines() if "AS_REQ" in line and "ISSUE" in line)
        return sum(f" {principal}@{REALM} for " in line for line in issued)

    def administer(self, *words: object) -> None:
        self._run("/usr/sbin/kadmin.local", *map(str, words))

    def _environment(self) -> list[str]:
        file = self.configuration()
        return ["env", "-u", "KRB5CCNAME", f"KRB5_CONFIG={file}", f"KRB5_KDC_PROFILE={file}"]

    def _run(self, *line: str) -> None:
        done = subprocess.run([*self._environment(), *line], capture_output=True, check=False)
        if done.returncode != 0:
            raise RuntimeError(f"{line[0]}: {done.stderr.decode(errors='replace')}")
