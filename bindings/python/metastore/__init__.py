"""Records, watches, transactions, locks, elections and configuration on ZooKeeper, Oxia or etcd.

    with metastore.connect("memory:") as store, store.mutex("/m").lock() as held:
        store.put("/a", b"1")
        print(store.get("/a").value, held.valid_token())

A method that waits for the store has a twin whose name ends in `_async`. That gives a Future, which
a thread can wait for and a coroutine can await. All objects are thread-safe, except a Transaction.
Times are in seconds.
"""

from ._config import Config
from ._election import Candidate, Election
from ._errors import (
    BadVersionError,
    CancelledError,
    ClosedError,
    CorruptError,
    Error,
    FencedError,
    InternalError,
    InvalidArgumentError,
    LockBusyError,
    LockLostError,
    MigrationFailedError,
    NotEmptyError,
    NotFoundError,
    OutcomeUnknownError,
    OverloadedError,
    PermissionDeniedError,
    ReadOnlyError,
    SessionLostError,
    TimedOutError,
    UnauthenticatedError,
    UnavailableError,
    UnsupportedError,
)
from ._future import Future, Opening
from ._locks import Lock, Mutex, ReadWriteLock, ResourceLock, Semaphore
from ._open import connect, connect_async
from ._store import Store
from ._subscription import Subscription
from ._transaction import Transaction
from ._values import (
    Capability,
    ConfigSnapshot,
    Contender,
    Credentials,
    Event,
    EventType,
    Leadership,
    LockEvent,
    LockState,
    Record,
    Role,
    SessionCause,
    SessionEvent,
    SessionEventType,
    Stat,
    StoreInfo,
    Version,
    Written,
)
from ._writer import Writer

__all__ = [
    "BadVersionError",
    "CancelledError",
    "Candidate",
    "Capability",
    "ClosedError",
    "Config",
    "ConfigSnapshot",
    "Contender",
    "CorruptError",
    "Credentials",
    "Election",
    "Error",
    "Event",
    "EventType",
    "FencedError",
    "Future",
    "InternalError",
    "InvalidArgumentError",
    "Leadership",
    "Lock",
    "LockBusyError",
    "LockEvent",
    "LockLostError",
    "LockState",
    "MigrationFailedError",
    "Mutex",
    "NotEmptyError",
    "NotFoundError",
    "Opening",
    "OutcomeUnknownError",
    "OverloadedError",
    "PermissionDeniedError",
    "ReadOnlyError",
    "ReadWriteLock",
    "Record",
    "ResourceLock",
    "Role",
    "Semaphore",
    "SessionCause",
    "SessionEvent",
    "SessionEventType",
    "SessionLostError",
    "Stat",
    "Store",
    "StoreInfo",
    "Subscription",
    "TimedOutError",
    "Transaction",
    "UnauthenticatedError",
    "UnavailableError",
    "UnsupportedError",
    "Version",
    "Writer",
    "Written",
    "connect",
    "connect_async",
]
