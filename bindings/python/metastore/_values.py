"""The plain values that calls take and give."""

from __future__ import annotations

import enum
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from . import _library as c
from ._errors import InvalidArgumentError


@dataclass(frozen=True)
class Version:
    """Names one state of one record, for compare-and-set. Versions have no order."""

    number: int
    epoch: int = 0

    def __post_init__(self) -> None:
        if not (-(2**63) <= self.number < 2**63 and 0 <= self.epoch < 2**32):
            raise InvalidArgumentError(f"the version {self} is out of range")

    def __str__(self) -> str:
        return f"{self.epoch}:{self.number}" if self.epoch else str(self.number)

    @classmethod
    def parse(cls, text: str) -> Version:
        """Reads what `str` gave, or what the command printed."""
        epoch, colon, number = text.rpartition(":")
        try:
            return cls(int(number), int(epoch) if colon else 0)
        except ValueError:
            message = f"bad version {text!r}: give one that a read or a put returned"
            raise InvalidArgumentError(message) from None


class Stat:
    """What the store knows about a record."""

    # Most are never looked at, so each keeps the bytes of its C struct until it is.
    __slots__ = ("_bytes",)

    def __init__(self, packed: bytes) -> None:
        self._bytes = packed

    def _unpack(self) -> c.CStat:
        return c.CStat.from_buffer_copy(self._bytes)

    @property
    def version(self) -> Version:
        version = self._unpack().version
        return Version(version.number, version.epoch)

    @property
    def revision(self) -> int:
        """Larger after each write to the path, even across a delete or a migration."""
        return int(self._unpack().revision)

    @property
    def session(self) -> int | None:
        """The session that an ephemeral record ends with."""
        return self._unpack().session or None

    @property
    def ephemeral(self) -> bool:
        return bool(self._unpack().flags & c.STAT_EPHEMERAL)

    @property
    def created_by_self(self) -> bool:
        """The record is ephemeral, and this store made it."""
        return bool(self._unpack().flags & c.STAT_CREATED_BY_SELF)

    @property
    def in_this_session(self) -> bool:
        """The record is ephemeral, and bound to the session that read or wrote it."""
        return bool(self._unpack().flags & c.STAT_IN_THIS_SESSION)

    @property
    def created(self) -> float | None:
        """Seconds since 1970 by the server's clock, where it keeps such times."""
        return self._unpack().created_ms / 1000 or None

    @property
    def modified(self) -> float | None:
        return self._unpack().modified_ms / 1000 or None

    def _key(self) -> tuple[Version, int]:
        return self.version, self.revision

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stat) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        return f"Stat(version={self.version}, revision={self.revision}, ephemeral={self.ephemeral})"


class Record(NamedTuple):
    value: bytes
    stat: Stat


class Written(NamedTuple):
    """The outcome of a put. `path` has its number if the put was sequential."""

    path: str
    stat: Stat


class EventType(enum.Enum):
    CREATED = 1
    MODIFIED = 2
    DELETED = 3
    CHILDREN_CHANGED = 4
    #: Events at or below the path may have been missed: read again.
    RESYNC = 5


class Event(NamedTuple):
    type: EventType
    path: str


class SessionEventType(enum.Enum):
    #: The server is silent; the session may still be alive.
    CONNECTION_LOST = 1
    RECONNECTED = 2
    #: Ephemeral records are gone, or soon will be, unless the cause is a migration.
    SESSION_LOST = 3
    SESSION_REESTABLISHED = 4


class SessionCause(enum.Enum):
    NETWORK = 1
    #: The server ended the session.
    EXPIRED = 2
    #: No heartbeat was answered in time, so the store gave the session up.
    DEADLINE = 3
    #: Writes pause for a move to another store; ephemeral records and locks are kept.
    MIGRATION = 4


class SessionEvent(NamedTuple):
    type: SessionEventType
    cause: SessionCause
    detail: str


class LockState(enum.Enum):
    HELD = 1
    #: Someone else may hold it by now: stop work until it is held again.
    SUSPENDED = 2
    LOST = 3
    RELEASED = 4


class LockEvent(NamedTuple):
    state: LockState
    token: int | None
    detail: str


class Contender(NamedTuple):
    """A holder or a waiter. `owner` is the `name` that its store was opened with."""

    name: str
    owner: str
    holds: bool


class Role(enum.Enum):
    #: The seat is empty, or this store has no session.
    NO_LEADER = 1
    LEADING = 2
    FOLLOWING = 3


class Leadership(NamedTuple):
    """An election as one candidate or observer sees it. Only the leader has a token."""

    role: Role
    leader: bytes | None
    token: int | None


class ConfigSnapshot(NamedTuple):
    #: The base values, with the overrides on top.
    values: Mapping[str, str]
    overrides: Mapping[str, str]
    generation: int
    #: Why the stored record is not wholly in force. The values are then the last good ones.
    problem: str | None
    #: In an event: the keys whose values differ from those of the event before.
    changed: frozenset[str]


class Capability(enum.Flag):
    """What only some backends can do."""

    NONE = 0
    GUARDED_WRITES = 1
    TRANSACTIONS = 2
    ORDERED_SEQUENCES = 4


class StoreInfo(NamedTuple):
    """The store that calls go to now. A migration changes all of it."""

    url: str
    server_version: str
    capabilities: Capability


@dataclass(frozen=True)
class Credentials:
    """What one endpoint asks of its clients. metastore/options.h explains each field."""

    username: str = ""
    password: str = field(default="", repr=False)
    token: str = field(default="", repr=False)
    acl: str = ""
    tls: bool = False
    ca_file: str | os.PathLike[str] = ""
    cert_file: str | os.PathLike[str] = ""
    key_file: str | os.PathLike[str] = ""
    sasl: str = ""
    keytab_file: str | os.PathLike[str] = ""
    principal: str = ""
    service_principal: str = ""
