"""An exception for each kind of error."""

from __future__ import annotations

from typing import ClassVar


class Error(Exception):
    """A write that fails changed nothing, unless it was cancelled or its outcome is unknown."""

    #: A stable name in lower case, as the command prints it.
    kind: ClassVar[str]
    #: The index of the operation that failed a transaction, if one did.
    failed_operation: int | None = None


class NotFoundError(Error):
    """There is no such record."""

    kind = "not_found"


class BadVersionError(Error):
    """The record is not in the state that the write expected."""

    kind = "bad_version"


class NotEmptyError(Error):
    """The record has children."""

    kind = "not_empty"


class LockBusyError(Error):
    """Someone else still held the lock, or led, when the wait ran out."""

    kind = "lock_busy"


class LockLostError(Error):
    """The lock is no longer held."""

    kind = "lock_lost"


class FencedError(Error):
    """The lock that guarded the write is gone."""

    kind = "fenced"


class InvalidArgumentError(Error, ValueError):
    """A malformed URL, path or option, or input past a limit."""

    kind = "invalid_argument"


class UnavailableError(Error):
    """The store could not be reached before the deadline."""

    kind = "unavailable"


class TimedOutError(Error):
    """The store was reachable, but the deadline passed."""

    kind = "timeout"


class OutcomeUnknownError(Error):
    """The write may have been applied; read to find out."""

    kind = "outcome_unknown"


class SessionLostError(Error):
    """The session that the call depended on has ended."""

    kind = "session_lost"


class OverloadedError(Error):
    """A queue or quota is full; try again later."""

    kind = "overloaded"


class UnauthenticatedError(Error):
    """The server refused the credentials."""

    kind = "unauthenticated"


class PermissionDeniedError(Error):
    """The credentials do not allow this."""

    kind = "permission_denied"


class ReadOnlyError(Error):
    """This store takes no writes."""

    kind = "read_only"


class UnsupportedError(Error):
    """This backend cannot do that safely."""

    kind = "unsupported"


class CorruptError(Error):
    """Stored data cannot be read."""

    kind = "corrupt"


class CancelledError(Error):
    """The caller gave up. A write that was sent may still be applied."""

    kind = "cancelled"


class ClosedError(Error):
    """The store or handle is closed."""

    kind = "closed"


class MigrationFailedError(Error):
    """A migration was refused or undone."""

    kind = "migration_failed"


class InternalError(Error):
    """Anything else."""

    kind = "internal"


# By their numbers in c.h.
BY_NUMBER: dict[int, type[Error]] = {
    1: NotFoundError,
    2: BadVersionError,
    3: NotEmptyError,
    4: LockBusyError,
    5: LockLostError,
    6: FencedError,
    7: InvalidArgumentError,
    8: UnavailableError,
    9: TimedOutError,
    10: OutcomeUnknownError,
    11: SessionLostError,
    12: OverloadedError,
    13: UnauthenticatedError,
    14: PermissionDeniedError,
    15: ReadOnlyError,
    16: UnsupportedError,
    17: CorruptError,
    18: CancelledError,
    19: ClosedError,
    20: MigrationFailedError,
    21: InternalError,
}

# Tracebacks and pickles then give the name that a program catches.
for _class in Error, *BY_NUMBER.values():
    _class.__module__ = "metastore"
