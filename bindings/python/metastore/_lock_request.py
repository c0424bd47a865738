"""A wait for a lock, which is withdrawn however its caller stops waiting."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from . import _library as c
from ._connection import Connection
from ._convert import c_options, c_text, c_wait
from ._future import Opening
from ._runtime import runtime
from ._waiting import running_loop

if TYPE_CHECKING:
    from ._locks import Lock

R = TypeVar("R", bound="Lock")


class LockRequest(Opening[R]):
    """It exists before it is sent, so that Ctrl-C finds something to withdraw at any moment."""

    __slots__ = ("_arguments", "_handed_out", "_blocks_loop")

    def __init__(
        self,
        connection: Connection,
        make_lock: Callable[[Connection, str, c.Result], R],
        function: Any,
        path: str,
        *arguments: object,
        timeout: float | None,
        flags: int = 0,
    ) -> None:
        super().__init__(connection, functools.partial(make_lock, connection, path))
        options = self._cancellable(c_options(flags))
        self._arguments: tuple[Any, ...]
        self._arguments = (function, c_text(path), *arguments, c_wait(timeout), options)
        self._handed_out: Callable[[], _CallersFuture[R] | None] = lambda: None
        self._blocks_loop = False

    def send_and_wait(self) -> R:
        self._blocks_loop = running_loop() is not None
        try:
            self._submit()
            return self.result()
        except BaseException:
            self._abandon()
            raise

    def _complete(self, value: R) -> None:
        value._blocked_loop = self._blocks_loop
        super()._complete(value)

    def send(self) -> Opening[R]:
        future = _CallersFuture(self)
        self._handed_out = weakref.ref(future)
        self._when_done(self._pass_on)
        self._submit()
        return future

    def _submit(self) -> None:
        function, *arguments = self._arguments
        function(self._connection.handle, *arguments, self._receiver())

    def _pass_on(self) -> None:
        if (future := self._handed_out()) is None:
            self._close_value()
        elif self._error:
            future._fail(self._error)
        else:
            future._complete(self._value)

    def _after_fork(self) -> None:
        super()._after_fork()
        if future := self._handed_out():
            future._after_fork()


class _CallersFuture(Opening[R]):
    """Dropping it withdraws the request, since no one could get the lock any more. That is the only
    sign of an asyncio task that was cancelled before it began to await."""

    __slots__ = ("_request",)

    def __init__(self, request: LockRequest[R]) -> None:
        super().__init__(request._connection, request._decode)
        self._request = request

    def cancel(self) -> bool:
        return self._request.cancel()

    def _when_done(self, waiter: Callable[[], object]) -> None:
        super()._when_done(waiter)
        self._stay_for_waiters()

    def _forget(self, waiter: Callable[[], object]) -> bool:
        found = super()._forget(waiter)
        self._request._forget(self.done)
        self._stay_for_waiters()
        return found

    def _stay_for_waiters(self) -> None:
        """A callback, or a task that nothing else refers to, can still get the lock."""
        if self._waiters and self.done not in self._request._waiters:
            self._request._when_done(self.done)

    def __del__(self) -> None:
        if not self._done and runtime.exit_thread is None:
            self.cancel()
