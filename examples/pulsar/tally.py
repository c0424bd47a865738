"""Counts what the clients of Traffic.java report about their messages."""

import collections
from collections.abc import Sequence

READERS = ("live", "replay")


class Tally:
    """A message is named TOPIC-NUMBER, and one of a transaction TOPIC-NUMBER.PART."""

    def __init__(self, events: Sequence[Sequence[str]]) -> None:
        self._named: dict[tuple[str, ...], set[str]] = collections.defaultdict(set)
        # Pulsar may deliver a message again until its acknowledgement has succeeded.
        self.doubled: set[str] = set()
        for event, name, *reader in events:
            settled = "received" if reader == ["replay"] else "consumed"
            if event == "received" and name in self.named(settled, *reader):
                self.doubled.add(name)
            self.named(event, *reader).add(name)

    def named(self, event: str, *reader: str) -> set[str]:
        return self._named[(event, *reader)]

    def count(self, event: str, topic: str) -> int:
        return sum(name.startswith(topic) for name in self.named(event))

    def awaited_by(self, reader: str) -> set[str]:
        """A send or commit that got no answer counts once anyone has received a part of it."""
        taken = {name.split(".")[0] for name in self.named("accepted") | self._delivered()}
        due = {name for name in self.named("offered") if name.split(".")[0] in taken}
        return due - self.named("received", reader)

    def lost(self) -> set[str]:
        return {name for reader in READERS for name in self.awaited_by(reader)}

    def uncommitted(self) -> set[str]:
        """Those that were delivered though their producer never asked to commit them."""
        return self._delivered() - self.named("offered")

    def _delivered(self) -> set[str]:
        return {name for reader in READERS for name in self.named("received", reader)}
