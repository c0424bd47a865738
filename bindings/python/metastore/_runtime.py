"""Delivers the library's results and events to Python.

The library's threads never enter the interpreter. They put everything in one C queue, and a daemon
thread of this module takes it out in batches. That thread runs no user code and never sees Ctrl-C,
so a result cannot be lost halfway, and a listener can wait for one.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import logging
import queue
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from . import _library as c
from ._convert import error_of, record_of, text_of, written_of
from ._errors import ClosedError, OverloadedError
from ._values import Record, Stat, Written
from ._worker import Worker, log

if TYPE_CHECKING:
    from ._future import Future
    from ._subscription import Subscription

# The store's own log is silent until the program sets logging up. A listener's exception is not.
library_log = logging.getLogger("metastore.library")
library_log.addHandler(logging.NullHandler())

LOG_TAG = 1
_BATCH = 1024
# A handler that falls this far behind misses lines, as a C receiver does.
_MOST_WAITING_LINES = 10_000

#: The contexts of receivers. Each names one future or one subscription.
next_tag = itertools.count(LOG_TAG + 1).__next__
#: The calls in flight. Whoever removes a future from here is the one to complete it.
pending: dict[int, Future[Any]] = {}
subscriptions: dict[int, weakref.ref[Subscription[Any]]] = {}


class Runtime:
    def __init__(self) -> None:
        #: How many forks lie between the process that imported this and the present one.
        self.forks = 0
        self.log_worker = Worker("metastore-log")
        #: Is called whenever the threads have been started in a process.
        self.on_start: Callable[[], None] = lambda: None
        self._reset()

    def _reset(self) -> None:
        #: The address of the C queue, or 0 before the first call.
        self.queue = 0
        self.delivery_thread: int | None = None
        #: Set once the interpreter is exiting. Nothing is delivered after that.
        self.exit_thread: int | None = None
        #: Work for a thread that closes handles, since that can block. A finalizer may add to it.
        self.chores: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._starting = threading.Lock()

    def start(self) -> int:
        with self._starting:
            if self.queue:
                return self.queue
            self.check_may_wait()
            address: int = c.queue_new()
            if not address:
                raise OverloadedError(
                    "the process is out of file descriptors; close some, or raise `ulimit -n`"
                )
            _spawn("metastore-close", _do_chores, self.chores)
            _spawn("metastore-results", self._deliver, address)
            self.queue = address
        self.on_start()
        return address

    def may_wait(self) -> bool:
        return threading.get_ident() not in (self.delivery_thread, self.exit_thread)

    def check_may_wait(self) -> None:
        if self.may_wait():
            return
        if threading.get_ident() == self.exit_thread:
            raise ClosedError(
                "the interpreter is exiting, and metastore has closed its stores; register an "
                "atexit function that needs one after you import metastore"
            )
        raise RuntimeError(
            "a finalizer cannot wait for a call, since the garbage collector may run it on the "
            "thread that delivers results; use the method whose name ends in _async"
        )

    def after_fork(self) -> None:
        """In the child, which has none of the threads. It starts its own at its first call."""
        self.forks += 1
        c.queue_close(self.queue)
        self._reset()
        while pending:
            _, future = pending.popitem()
            future._after_fork()
        for reference in subscriptions.copy().values():
            if subscription := reference():
                subscription._after_fork()

    def _deliver(self, address: int) -> None:
        self.delivery_thread = threading.get_ident()
        results = (c.Result * _BATCH)()
        size = ctypes.sizeof(c.Result)
        view = memoryview(results).cast("B")
        while True:
            count = c.queue_take(address, results, size, _BATCH, c.FOREVER)
            if self.exit_thread is not None:
                return
            self._deliver_batch(results, view[: count * size])

    # A function of its own, so that no variable keeps the last result alive: that may be a lock.
    def _deliver_batch(self, results: ctypes.Array[c.Result], packed: memoryview) -> None:
        take, string_at, new = pending.pop, ctypes.string_at, tuple.__new__
        for index, head in enumerate(c.RESULT_HEAD.iter_unpack(packed)):
            tag, error, path, value, size, stat = head
            future = take(tag, None)
            try:
                if future is None:
                    self._deliver_other(results[index])
                elif error:
                    future._fail(error_of(results[index]))
                # The next two do what those functions do, from the fields that are at hand.
                elif future._decode is record_of:
                    future._complete(new(Record, (string_at(value, size), Stat(stat))))
                elif future._decode is written_of:
                    future._complete(new(Written, (string_at(path).decode(), Stat(stat))))
                else:
                    future._complete(future._decode(results[index]))
            except Exception as problem:  # such as a lack of memory or of threads
                if future is None or future.done():
                    log.exception("a result or an event could not be delivered")
                else:
                    future._fail(problem)

    def _deliver_other(self, result: c.Result) -> None:
        if result.context == LOG_TAG:
            level = logging.INFO + 10 * result.state
            if library_log.isEnabledFor(level) and self.log_worker.backlog() < _MOST_WAITING_LINES:
                line = text_of(result.message)
                self.log_worker.post(functools.partial(library_log.log, level, "%s", line))
        elif reference := subscriptions.get(result.context):
            if subscription := reference():
                subscription._receive(result)
        # What is left was cancelled, and the handle that it brings is nobody's.
        elif result.lock:
            c.lock_release(result.lock, c.NOWHERE)
            Handle(result.lock, c.lock_close)
        elif result.candidate:
            c.candidate_resign(result.candidate, c.NOWHERE)
            Handle(result.candidate, c.candidate_close)
        else:
            Handle(result.config, c.config_close)
            Handle(result.subscription, c.subscription_close)


def _spawn(name: str, function: Callable[..., None], argument: object) -> None:
    threading.Thread(target=function, args=(argument,), name=name, daemon=True).start()


def _do_chores(chores: queue.SimpleQueue[Callable[[], object]]) -> None:
    while True:
        chores.get()()


runtime = Runtime()


class Handle(ctypes.c_void_p):
    """A C handle. It is closed when the last reference goes, so never during a call on it."""

    def __init__(self, address: int | None, close: Callable[[int], None]) -> None:
        self._forks = runtime.forks
        self._runtime = runtime
        self._close = functools.partial(close, address or 0)
        super().__init__(address)

    def __del__(self) -> None:
        if self.value and self._forks == self._runtime.forks:
            # Other finalizers of the same garbage can still reach this, and must find it NULL.
            self.value = None
            self._runtime.chores.put(self._close)
