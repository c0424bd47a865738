"""An open store."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from . import _library as c
from ._config import Config, open_config
from ._connection import Connection
from ._convert import (
    Bytes,
    c_bytes,
    c_read_options,
    c_text,
    items_of,
    name_of,
    record_of,
    stat_of,
    text_of,
    value_of,
)
from ._election import Election
from ._future import Future, Lookup, Opening
from ._lock_request import LockRequest
from ._locks import Mutex, ReadWriteLock, ResourceLock, Semaphore
from ._subscription import Subscription
from ._values import (
    Capability,
    Event,
    EventType,
    Record,
    SessionCause,
    SessionEvent,
    SessionEventType,
    Stat,
    StoreInfo,
)
from ._writer import Writer


class Store(Writer):
    """A tree of small records, from `connect`.

    It opens a new session whenever it loses one, and follows its data when an operator moves that
    to another store. Calls made meanwhile wait, up to their `timeout`, and then raise
    UnavailableError or TimedOutError. A `fresh` read sees every write that any client had completed
    before it. A store always reads its own completed writes.
    """

    def __init__(self, connection: Connection, url: str) -> None:
        super().__init__(connection, {})
        self._url = url

    def get(self, path: str, *, fresh: bool = False, timeout: float | None = None) -> Record:
        """Raises NotFoundError if there is no record."""
        return self.get_async(path, fresh=fresh, timeout=timeout)._finish()

    def get_async(
        self, path: str, *, fresh: bool = False, timeout: float | None = None
    ) -> Future[Record]:
        options = c_read_options(fresh, timeout)
        connection = self._connection
        future = Future(connection, record_of)
        c.get(connection.handle, c_text(path), options, future._receiver())
        return future

    def exists(
        self, path: str, *, fresh: bool = False, timeout: float | None = None
    ) -> Stat | None:
        return self.exists_async(path, fresh=fresh, timeout=timeout)._finish()

    def exists_async(
        self, path: str, *, fresh: bool = False, timeout: float | None = None
    ) -> Future[Stat | None]:
        options = c_read_options(fresh, timeout)
        future = Lookup(self._connection, stat_of)
        c.exists(self._connection.handle, c_text(path), options, future._receiver())
        return future

    def children(
        self, path: str, *, fresh: bool = False, timeout: float | None = None
    ) -> list[str]:
        """The sorted names of the direct children; none if the path is absent."""
        return self.children_async(path, fresh=fresh, timeout=timeout)._finish()

    def children_async(
        self, path: str, *, fresh: bool = False, timeout: float | None = None
    ) -> Future[list[str]]:
        options = c_read_options(fresh, timeout)
        future = Future(self._connection, lambda result: list(map(name_of, items_of(result))))
        c.children(self._connection.handle, c_text(path), options, future._receiver())
        return future

    def watch(
        self, path: str, listener: Callable[[Event], object] | None = None
    ) -> Subscription[Event]:
        """Reports changes at and below `path` from now on, through lost sessions and moves.

        Events carry no values, and quick changes to one record may be reported as one.
        """
        return _Watch(self._connection, path, listener)._start_and_wait(c.watch, c_text(path))

    def watch_async(
        self, path: str, listener: Callable[[Event], object] | None = None
    ) -> Opening[Subscription[Event]]:
        return _Watch(self._connection, path, listener)._start_async(c.watch, c_text(path))

    def on_session_event(
        self, listener: Callable[[SessionEvent], object] | None = None
    ) -> Subscription[SessionEvent]:
        """Reports what happens to the session from now on."""
        events = Subscription(self._connection, None, _session_event_of, listener)
        return events._start(c.on_session_event, self._connection.handle)

    def mutex(self, path: str) -> Mutex:
        return Mutex(self._connection, path)

    def read_write_lock(self, path: str) -> ReadWriteLock:
        return ReadWriteLock(self._connection, path)

    def semaphore(self, path: str, permits: int) -> Semaphore:
        return Semaphore(self._connection, path, permits)

    def acquire(
        self, path: str, value: Bytes = b"", *, timeout: float | None = 0, takeover: bool = False
    ) -> ResourceLock:
        """Takes a resource lock. By default it only tries, and raises LockBusyError.

        It waits up to `timeout`, or with None for ever. With `takeover`, it replaces a holder whose
        value equals this one, as an earlier run of the same owner.
        """
        return self._resource_request(path, value, timeout, takeover).send_and_wait()

    def acquire_async(
        self, path: str, value: Bytes = b"", *, timeout: float | None = 0, takeover: bool = False
    ) -> Opening[ResourceLock]:
        return self._resource_request(path, value, timeout, takeover).send()

    def election(self, path: str) -> Election:
        return Election(self._connection, path)

    def config(self, path: str, base: Mapping[str, str] | None = None) -> Config:
        """Follows the overrides in the record at `path`, which need not exist."""
        return self.config_async(path, base)._finish()

    def config_async(self, path: str, base: Mapping[str, str] | None = None) -> Opening[Config]:
        return open_config(self._connection, path, base or {})

    def info(self) -> StoreInfo:
        return self.info_async()._finish()

    def info_async(self) -> Future[StoreInfo]:
        future = Future(self._connection, _info_of)
        c.info(self._connection.handle, future._receiver())
        return future

    def close(self) -> None:
        """Fails pending calls with ClosedError, releases locks and ends the session."""
        self.__exit__()

    def close_async(self) -> Future[None]:
        return self._connection.close()

    def __repr__(self) -> str:
        closed = "" if self._connection.handle else ", closed"
        return f"<metastore.Store {self._url!r}{closed}>"

    def _begin_close(self) -> Future[None]:
        return self.close_async()

    def _resource_request(
        self, path: str, value: Bytes, timeout: float | None, takeover: bool
    ) -> LockRequest[ResourceLock]:
        value = c_bytes(value)
        call = (c.lock_resource, path, value, len(value))
        flags = c.TAKEOVER if takeover else 0
        return LockRequest(self._connection, ResourceLock, *call, timeout=timeout, flags=flags)


class _Watch(Subscription[Event]):
    """If its reader falls too far behind, one RESYNC takes the place of all that it has missed."""

    def __init__(
        self, connection: Connection, path: str, listener: Callable[[Event], object] | None
    ) -> None:
        super().__init__(connection, None, _event_of, listener)
        self._path = path

    def _push(self, event: Event) -> None:
        if len(self._events) == self._events.maxlen and not self._ended:
            self._events.clear()
            event = Event(EventType.RESYNC, self._path)
        super()._push(event)


def _event_of(result: c.Result) -> Event:
    return Event(EventType(result.state), text_of(result.path))


def _session_event_of(result: c.Result) -> SessionEvent:
    kind, cause = SessionEventType(result.state), SessionCause(result.cause)
    return SessionEvent(kind, cause, text_of(result.message))


def _info_of(result: c.Result) -> StoreInfo:
    # A later library may know more of them.
    known = result.capabilities & sum(each.value for each in Capability)
    return StoreInfo(text_of(result.path), text_of(value_of(result)), Capability(known))
