"""`metastore serve`. Each setting becomes an option: shards="4" gives --shards 4."""

from . import base


class Server(base.Server):
    def command_line(self, node: int) -> list[str]:
        line = [base.command(), "serve", "--listen", self.address(node)]
        # With a data folder, a restart keeps the records.
        for name, value in {"data": "data", **self.settings}.items():
            if value:
                line += [f"--{name}", value]
        return line

    def url(self, name: str) -> str:
        return f"oxia://{self.address()}/{name}"
