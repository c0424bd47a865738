"""What happens to open stores when the process exits or forks."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import os
import sys
import threading
import time

from . import _library as c
from ._connection import connections
from ._runtime import runtime
from ._worker import Worker

_LISTENER_SECONDS = 1
_CLOSE_SECONDS = 5


def close_all() -> None:
    """Ends every session, so that others need not wait for its locks to time out.

    Delivery stops first. A daemon thread that waits for a call so stays asleep until the process
    ends, where it would otherwise wake up to print a ClosedError.
    """
    if runtime.exit_thread is not None:
        return
    with contextlib.suppress(KeyboardInterrupt):
        try:
            # The interpreter aborts if it ends a daemon thread that is in the middle of a print.
            _wait_for(Worker.stop_all(), _LISTENER_SECONDS)
        finally:
            runtime.exit_thread = threading.get_ident()
            if runtime.queue:
                _end_sessions()


def _wait_for(events: list[threading.Event], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for event in events:
        event.wait(max(0, deadline - time.monotonic()))


def _end_sessions() -> None:
    deadline = time.monotonic() + _CLOSE_SECONDS
    queue = c.queue_new() or 0
    left = 0
    for reference in connections.copy().values():
        if (connection := reference()) and connection.forks == runtime.forks:
            c.shutdown(connection.handle, c.RECEIVER.pack(0, 0, queue))
            left += 1
    result = c.Result()
    while queue and left and time.monotonic() < deadline:
        left -= c.queue_take(queue, result, ctypes.sizeof(result), 1, 100)
    # Stores that were dropped are still being closed.
    dropped = threading.Event()
    runtime.chores.put(dropped.set)
    runtime.chores.put(threading.Event().wait)
    _wait_for([dropped], deadline - time.monotonic())


def _follow_multiprocessing() -> None:
    """Its children leave by os._exit, and run only its own finalizers before."""
    module = sys.modules.get("multiprocessing")
    if module and module.parent_process():
        from multiprocessing import util

        util.Finalize(None, _close_all_after_other_threads, exitpriority=-1000)


def _close_all_after_other_threads() -> None:
    def close_after(threads: list[threading.Thread]) -> None:
        for thread in threads:
            thread.join()
        close_all()

    here = threading.current_thread()
    if others := [each for each in threading.enumerate() if not each.daemon and each is not here]:
        threading.Thread(target=close_after, args=(others,), name="metastore-exit").start()
    else:
        close_all()


def install() -> None:
    """At import, so that the program's own atexit functions run first and can use their stores."""
    atexit.register(close_all)
    os.register_at_fork(after_in_child=runtime.after_fork)
    runtime.on_start = _follow_multiprocessing
