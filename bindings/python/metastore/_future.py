"""Calls in flight, and the objects that must be closed."""

from __future__ import annotations

import abc
import contextlib
import functools
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from . import _library as c
from ._convert import check_listener, checked_seconds, nothing_of
from ._errors import CancelledError, ClosedError, NotFoundError
from ._runtime import Handle, next_tag, pending, runtime
from ._waiting import Latch, running_loop

if TYPE_CHECKING:
    import asyncio

    from ._connection import Connection

T = TypeVar("T")
R = TypeVar("R", bound="Resource")

_pack_receiver = c.RECEIVER.pack


class Future(Latch, Generic[T]):
    """A call in flight. Wait for it with `result`, or `await` it.

    Dropping it lets the call go on, except that a request for a lock is withdrawn.
    """

    __slots__ = ("_connection", "_decode", "_tag", "_value", "_error", "_cancel", "__weakref__")

    _value: T

    def __init__(self, connection: Connection, decode: Callable[[c.Result], T]) -> None:
        self._done = False
        self._waiters = []
        self._connection = connection
        self._decode = decode
        self._tag = next_tag()
        self._error: Exception | None = None
        self._cancel: Handle | None = None

    def done(self) -> bool:
        return self._done

    def result(self, timeout: float | None = None) -> T:
        """Waits for the call, and gives its value or raises its error.

        If `timeout` passes first, this raises the built-in TimeoutError, and the call goes on.
        """
        if not self._done:
            self.exception(timeout)
        if self._error:
            raise self._error
        return self._value

    def exception(self, timeout: float | None = None) -> Exception | None:
        """Waits as `result` does, and gives the call's error."""
        if not self._done and not self._wait(timeout and checked_seconds(timeout)):
            raise TimeoutError(f"the call is still in flight after {timeout} seconds")
        return self._error

    def add_done_callback(self, callback: Callable[[Future[T]], object]) -> None:
        """Has the store's listener thread call `callback` with this future, once it is done."""
        check_listener(callback)
        post: Callable[[Callable[[], object]], object] = self._connection.listeners.post
        # asyncio.wait passes one that is safe only on its loop.
        if getattr(callback, "__module__", None) == "asyncio.tasks" and (loop := running_loop()):
            post = functools.partial(_post_to_loop, loop)
        self._when_done(_DoneCallback(post, callback, self))

    def remove_done_callback(self, callback: Callable[[Future[T]], object]) -> int:
        """Gives the number of times that it had been added and was still to be called."""
        added = [each for each in self._waiters.copy() if isinstance(each, _DoneCallback)]
        return sum(self._forget(each) for each in added if each.callback == callback)

    def cancelled(self) -> bool:
        return isinstance(self._error, CancelledError)

    def cancel(self) -> bool:
        """Fails the future with CancelledError, and tells whether that came before its result.

        A wait for a lock is given up, and a lock that is granted all the same is released. A write
        may still be applied.
        """
        if pending.pop(self._tag, None) is None:
            return False
        c.cancel_request(self._cancel)
        self._fail(CancelledError("the call was cancelled"))
        return True

    def __await__(self) -> Generator[Any, None, T]:
        """Cancelling the task that waits here cancels the call."""
        if not self._done:
            try:
                yield from self._wait_in_loop().__await__()
            except BaseException:
                self._abandon()
                raise
        return self.result()

    def __repr__(self) -> str:
        outcome = repr(self._error) if self._error else "done" if self._done else "in flight"
        return f"<metastore.Future, {outcome}>"

    def _receiver(self) -> bytes:
        """The last argument of the C call. It comes last, so that no other can still be refused."""
        queue = runtime.queue or runtime.start()
        pending[self._tag] = self
        return _pack_receiver(0, self._tag, queue)

    def _cancellable(self, options: c.CallOptions) -> c.CallOptions:
        options.cancel = self._cancel = Handle(c.cancel_new(), c.cancel_close)
        return options

    def _complete(self, value: T) -> None:
        self._value = value
        self._done = True
        if self._waiters:
            self._open()

    def _fail(self, error: Exception) -> None:
        self._error = error
        self._open()

    def _after_fork(self) -> None:
        self._waiters.clear()
        self._error = ClosedError("the call was made before fork(), and stays with the parent")
        self._done = True

    def _finish(self) -> T:
        """Waits for a call whose future no one else has."""
        try:
            return self.result()
        except BaseException:
            self._abandon()
            raise

    def _abandon(self) -> None:
        self.cancel()


class _DoneCallback:
    __slots__ = ("_post", "callback", "_future")

    def __init__(
        self,
        post: Callable[[Callable[[], object]], object],
        callback: Callable[[Future[Any]], object],
        future: Future[Any],
    ) -> None:
        self._post, self.callback, self._future = post, callback, future

    def __call__(self) -> None:
        self._post(functools.partial(self.callback, self._future))


def _post_to_loop(loop: asyncio.AbstractEventLoop, task: Callable[[], object]) -> None:
    with contextlib.suppress(RuntimeError):  # the loop is closed
        loop.call_soon_threadsafe(task)


class Lookup(Future[Any]):
    """Gives None if there is no such record."""

    __slots__ = ()

    def _fail(self, error: Exception) -> None:
        if isinstance(error, NotFoundError):
            self._complete(None)
        else:
            super()._fail(error)


class Closing(Future[None]):
    """Succeeds if the store is closed already."""

    __slots__ = ()

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection, nothing_of)

    def _fail(self, error: Exception) -> None:
        if isinstance(error, ClosedError):
            self._complete(None)
        else:
            super()._fail(error)


class Opening(Future[R]):
    """The future of something that must be closed, such as a lock. It also serves `async with`."""

    __slots__ = ("_undo",)

    def __init__(
        self,
        connection: Connection,
        decode: Callable[[c.Result], R],
        undo: Callable[[], object] | None = None,
    ) -> None:
        """`undo` is called if the call fails or is cancelled."""
        super().__init__(connection, decode)
        self._undo = undo

    async def __aenter__(self) -> R:
        return await (await self).__aenter__()

    async def __aexit__(self, *_: object) -> None:
        await self._value.__aexit__()

    def _fail(self, error: Exception) -> None:
        try:
            if self._undo:
                self._undo()
        finally:
            super()._fail(error)

    def _abandon(self) -> None:
        if not self.cancel():
            self._when_done(self._close_value)

    def _close_value(self) -> None:
        if self._error is None:
            self._value._begin_close()


class Resource(abc.ABC):
    """Is closed at the end of a `with` or `async with` block.

    That end raises nothing, so it never hides the block's own exception. It waits for the server
    for five seconds at most, and what is left to do goes on in the background.
    """

    _BRIEFLY = 5

    @abc.abstractmethod
    def _begin_close(self) -> Latch | None:
        """It does not block. It gives what there is to wait for."""

    def __enter__(self: R) -> R:
        return self

    def __exit__(self, *_: object) -> None:
        if (closing := self._begin_close()) and runtime.may_wait():
            closing._wait(self._BRIEFLY)

    async def __aenter__(self: R) -> R:
        return self

    async def __aexit__(self, *_: object) -> None:
        if (closing := self._begin_close()) and runtime.may_wait():
            await closing._wait_in_loop(self._BRIEFLY)

    def __reduce__(self) -> Any:
        raise TypeError(
            f"a metastore {type(self).__name__} cannot be copied or pickled; "
            "connect in each process"
        )
