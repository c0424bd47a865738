"""Mutexes, read-write locks, semaphores and resource locks."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from . import _library as c
from ._connection import Connection
from ._convert import (
    Bytes,
    c_bytes,
    c_count,
    c_text,
    items_of,
    name_of,
    nothing_of,
    text_of,
    value_of,
)
from ._errors import LockLostError
from ._future import Closing, Future, Opening
from ._lock_request import LockRequest
from ._runtime import Handle, runtime
from ._subscription import Subscription
from ._values import Contender, LockEvent, LockState
from ._writer import Writer

L = TypeVar("L", bound="Lock")


class Lock(Writer):
    """A lock that was granted. It is held until it is released, lost or dropped, or its `with`
    block ends. A short outage and a migration leave it held. Its writes are guarded.

    It is one grant, so it serves one `with` block. Take the lock again for the next.
    """

    def __init__(self, connection: Connection, path: str, result: c.Result) -> None:
        self._handle = Handle(result.lock, c.lock_close)
        super().__init__(connection, {"lock": self._handle})
        self.path = path
        self._entered = threading.Lock()
        self._blocked_loop = False

    @property
    def state(self) -> LockState:
        return LockState(c.lock_state(self._handle))

    def valid_token(self) -> int | None:
        """The fencing token, if the lock is held at this instant. It does not block.

        A token is positive, and larger for each later holder.
        """
        return c.lock_token(self._handle) or None

    def on_change(
        self, listener: Callable[[LockEvent], object] | None = None
    ) -> Subscription[LockEvent]:
        """Reports the present state, and then each change, up to LOST or RELEASED.

        Events follow the facts with a delay, so rest safety on `valid_token` and guarded writes.
        """
        changes = _LockChanges(self._connection, self, _lock_event_of, listener)
        return changes._start(c.lock_on_change, self._handle)

    def release(self) -> None:
        """Gives the lock up at once, and returns when its record is gone. It is idempotent."""
        self.release_async()._finish()

    def release_async(self) -> Future[None]:
        future = Closing(self._connection)
        c.lock_release(self._handle, future._receiver())
        return future

    def _begin_close(self) -> Future[None]:
        return self.release_async()

    def __enter__(self: L) -> L:
        if (state := self.state) in (LockState.LOST, LockState.RELEASED):
            raise LockLostError(f"the lock {self.path!r} is {state.name.lower()}; take it again")
        if not self._entered.acquire(blocking=False):
            raise RuntimeError(
                f"this grant of the lock {self.path!r} serves another block already; "
                "take the lock anew for each `with`"
            )
        return self

    async def __aenter__(self: L) -> L:
        if self._blocked_loop:
            await self.__aexit__()
            raise TypeError(
                f"the wait for the lock {self.path!r} blocked the event loop, which hangs once "
                "another task holds it; use the method whose name ends in _async"
            )
        return self.__enter__()

    def __del__(self) -> None:
        if runtime.exit_thread is None and self.valid_token():
            c.lock_release(self._handle, c.NOWHERE)
            warn_of_drop(f"the lock {self.path!r} was dropped while held, which released it")

    def __repr__(self) -> str:
        return f"<metastore.{type(self).__name__} {self.path!r}, {self.state.name.lower()}>"


class ResourceLock(Lock):
    """One ephemeral record with the holder's value. After a lost session it is suspended, and then
    held with a larger token, unless someone else has taken it."""

    def update_value(self, value: Bytes) -> None:
        """Keeps the token. Raises LockLostError if the lock has ended."""
        self.update_value_async(value)._finish()

    def update_value_async(self, value: Bytes) -> Future[None]:
        value = c_bytes(value)
        future = Future(self._connection, nothing_of)
        c.lock_update(self._handle, value, len(value), future._receiver())
        return future


def warn_of_drop(message: str) -> None:
    advice = "keep it in a variable, or use it in a `with` statement"
    warnings.warn(f"{message}; {advice}", RuntimeWarning, stacklevel=3)


class _LockChanges(Subscription[LockEvent]):
    def _receive(self, result: c.Result) -> None:
        event = self._decode(result)
        self._push(event)
        if event.state in (LockState.LOST, LockState.RELEASED):
            self._end()

    def _source_closed(self) -> None:
        """The lock's last event is on its way."""


def _lock_event_of(result: c.Result) -> LockEvent:
    return LockEvent(LockState(result.state), result.token or None, text_of(result.message))


class _Queued:
    """Names a lock whose contenders are served in order. Each call is a contender of its own, so
    no lock is re-entrant.

    A `timeout` is how long to wait for others before LockBusyError. 0 only tries, and None has no
    limit. After any exception the caller holds nothing.
    """

    _TAKEN_BY = "lock"

    def __init__(self, connection: Connection, path: str) -> None:
        self._connection = connection
        self.path = path

    def contenders(self) -> list[Contender]:
        """The holders and the waiters, in order."""
        return self.contenders_async()._finish()

    def contenders_async(self) -> Future[list[Contender]]:
        future = Future(self._connection, _contenders_of)
        c.contenders(self._connection.handle, c_text(self.path), future._receiver())
        return future

    def __repr__(self) -> str:
        return f"<metastore.{type(self).__name__} {self.path!r}>"

    # Hidden from type checkers, so that they go on refusing such a statement.
    if not TYPE_CHECKING:

        def __enter__(self, *_: object) -> None:
            raise TypeError(
                f"a {type(self).__name__} only names a lock; add .{self._TAKEN_BY}() to it after "
                f"`with`, or .{self._TAKEN_BY}_async() after `async with`"
            )

        __exit__ = __aenter__ = __aexit__ = __enter__

    def _request(self, function: Any, timeout: float | None, *more: int) -> LockRequest[Lock]:
        return LockRequest(self._connection, Lock, function, self.path, *more, timeout=timeout)


def _contenders_of(result: c.Result) -> list[Contender]:
    return [
        Contender(name_of(item), text_of(value_of(item)), bool(item.flags & c.ITEM_HOLDS))
        for item in items_of(result)
    ]


class Mutex(_Queued):
    """One holder at a time. On ZooKeeper it also excludes kazoo's Lock and Curator's mutex."""

    def lock(self, *, timeout: float | None = None) -> Lock:
        """Waits its turn, and raises LockBusyError after `timeout`. 0 only tries."""
        return self._request(c.lock_exclusive, timeout).send_and_wait()

    def lock_async(self, *, timeout: float | None = None) -> Opening[Lock]:
        return self._request(c.lock_exclusive, timeout).send()


class ReadWriteLock(Mutex):
    """One writer, by `lock`, or any number of readers. Neither kind starves."""

    def lock_shared(self, *, timeout: float | None = None) -> Lock:
        return self._request(c.lock_shared, timeout).send_and_wait()

    def lock_shared_async(self, *, timeout: float | None = None) -> Opening[Lock]:
        return self._request(c.lock_shared, timeout).send()


class Semaphore(_Queued):
    """Up to `permits` holders at a time, a number on which all contenders must agree."""

    _TAKEN_BY = "acquire"

    def __init__(self, connection: Connection, path: str, permits: int) -> None:
        super().__init__(connection, path)
        self.permits = c_count(permits, "the number of permits")

    def acquire(self, *, timeout: float | None = None) -> Lock:
        """Takes one permit, and raises LockBusyError after `timeout`. 0 only tries."""
        return self._request(c.lock_permit, timeout, self.permits).send_and_wait()

    def acquire_async(self, *, timeout: float | None = None) -> Opening[Lock]:
        return self._request(c.lock_permit, timeout, self.permits).send()
