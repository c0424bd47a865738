"""Events, for a listener or for iteration."""

from __future__ import annotations

import collections
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from . import _library as c
from ._connection import Connection
from ._convert import answer, check_listener, checked_seconds
from ._errors import ClosedError, InvalidArgumentError
from ._future import Opening, Resource
from ._runtime import Handle, next_tag, runtime, subscriptions
from ._waiting import Latch
from ._worker import call_logged

T = TypeVar("T")

# Those with listeners, which go on when the program drops them.
_listening: set[Subscription[Any]] = set()


class Subscription(Resource, Generic[T]):
    """Gives events, in order, until it or its source is closed.

    With a listener, it calls that on the store's listener thread. A listener may block and may call
    the store, and what it raises is logged. Without one, use `for`, `async for` or `get`.
    """

    def __init__(
        self,
        connection: Connection,
        source: object,
        decode: Callable[[c.Result], T],
        listener: Callable[[T], object] | None,
    ) -> None:
        if listener is not None:
            check_listener(listener)
        self._connection = connection
        self._source = source
        self._decode = decode
        self._listener = listener
        self._tag = next_tag()
        self._handle: Handle | None = None
        self._events: collections.deque[T] = collections.deque(maxlen=connection.max_pending_events)
        # It is opened, and replaced, whenever an event comes or the subscription ends.
        self._arrival = Latch()
        # No mutex guards this state. A signal handler or a finalizer could run while that is held,
        # and wait for a result from the thread that adds the events. Only that thread adds any.
        #: No more events are added.
        self._ended = False
        #: No more are given, even one that was added as it ended.
        self._closed = False
        self._scheduled = False
        self._calling = threading.RLock()

    def close(self) -> None:
        """Once this returns, the listener is not running and gets no more. It may call this."""
        self._begin_close()
        if runtime.may_wait():
            with self._calling:
                pass

    def get(self, timeout: float | None = None) -> T:
        """The next event. Raises the built-in TimeoutError, or ClosedError after the last."""
        deadline = None if timeout is None else time.monotonic() + checked_seconds(timeout)
        while isinstance(found := self._next_or_arrival(), Latch):
            if not found._wait(deadline and deadline - time.monotonic()):
                raise TimeoutError(f"no event came within {timeout} seconds")
        return found

    async def get_async(self) -> T:
        """As `get`. Cancelling it loses no event."""
        while isinstance(found := self._next_or_arrival(), Latch):
            await found._wait_in_loop()
        return found

    def __iter__(self) -> Subscription[T]:
        return self

    def __next__(self) -> T:
        try:
            return self.get()
        except ClosedError:
            raise StopIteration from None

    def __aiter__(self) -> Subscription[T]:
        return self

    async def __anext__(self) -> T:
        try:
            return await self.get_async()
        except ClosedError:
            raise StopAsyncIteration from None

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<metastore.Subscription, {'ended' if self._ended else 'open'}>"

    def _next_or_arrival(self) -> T | Latch:
        if self._listener is not None:
            raise InvalidArgumentError("the events go to a listener; leave that out to iterate")
        # Read in this order, neither an event nor the end can slip by.
        arrival, ended = self._arrival, self._ended
        if (event := self._take()) is not None:
            return event
        if ended:
            raise ClosedError("the subscription has ended")
        return arrival

    def _take(self) -> T | None:
        try:
            return None if self._closed else self._events.popleft()
        except IndexError:
            return None

    # Starting.

    def _receiver(self) -> bytes:
        queue = runtime.queue or runtime.start()
        tag, forget = self._tag, subscriptions.pop
        subscriptions[tag] = weakref.ref(self, lambda _: forget(tag, None))
        if self._listener is not None:
            _listening.add(self)
        return c.RECEIVER.pack(0, tag, queue)

    def _adopt(self, result: c.Result) -> Subscription[T]:
        self._handle = Handle(result.subscription, c.subscription_close)
        if self._ended:
            self._handle = None
        return self

    def _start(self, function: Any, handle: Handle | None) -> Subscription[T]:
        """By a C function that subscribes at once."""
        try:
            return answer(function(handle, self._receiver()), self._adopt)
        except BaseException:
            self._begin_close()
            raise

    def _start_async(self, function: Any, path: bytes) -> Opening[Subscription[T]]:
        """By one that asks the server."""
        future = Opening(self._connection, self._adopt, undo=self._begin_close)
        function(self._connection.handle, path, self._receiver(), future._receiver())
        return future

    def _start_and_wait(self, function: Any, path: bytes) -> Subscription[T]:
        try:
            return self._start_async(function, path)._finish()
        except BaseException:
            self._begin_close()
            raise

    # Events.

    def _receive(self, result: c.Result) -> None:
        self._push(self._decode(result))

    def _push(self, event: T) -> None:
        if self._ended:
            return
        self._events.append(event)
        if self._listener is None:
            self._wake_readers()
        elif not self._scheduled:
            self._scheduled = True
            try:
                self._connection.listeners.post(self._call_listener)
            except RuntimeError:  # there is no thread to be had, so the next event tries again
                self._scheduled = False
                raise

    def _wake_readers(self) -> None:
        """If `_push` and `_end` race here, a latch can go unopened. Whoever reads that one has
        come after the end, and so does not wait."""
        arrival, self._arrival = self._arrival, Latch()
        arrival._open()

    def _call_listener(self) -> None:
        assert self._listener is not None
        self._scheduled = False
        # Later events wait for another turn, so that the store's other listeners get theirs. The
        # one more is for a last event that `_take` makes up.
        for _ in range(len(self._events) + 1):
            with self._calling:
                if (event := self._take()) is None:
                    return
                call_logged(self._listener, event)

    # Ending.

    def _end(self) -> None:
        """The events that have come are still given."""
        self._ended = True
        self._handle = None
        subscriptions.pop(self._tag, None)
        _listening.discard(self)
        self._wake_readers()

    def _source_closed(self) -> None:
        self._end()

    def _begin_close(self) -> None:
        self._closed = True
        self._events.clear()
        self._end()

    def _after_fork(self) -> None:
        self._calling = threading.RLock()
        self._arrival = Latch()
        self._begin_close()
