"""A thread for work that may block, such as a user's listeners."""

from __future__ import annotations

import logging
import os
import queue
import threading
import weakref
from collections.abc import Callable

log = logging.getLogger("metastore")

_IDLE_SECONDS = 5


class Worker:
    """Runs tasks one at a time, in order, and logs what they raise. Idle, it has no thread.

    Posting takes no mutex. A signal handler or a finalizer could run while that is held, and wait
    for a result from the thread that delivers them, which posts too.
    """

    _stopped = False
    # Those whose threads are running.
    _active: set[Worker] = set()
    _all: weakref.WeakSet[Worker] = weakref.WeakSet()

    def __init__(self, name: str) -> None:
        self._name = name
        self._reset()
        self._all.add(self)

    def _reset(self) -> None:
        self._tasks: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        # Held by the one thread that runs tasks. Any other that was started meanwhile ends.
        self._running = threading.Lock()

    def post(self, task: Callable[[], object]) -> None:
        if self._stopped:
            return
        self._tasks.put(task)
        if not self._running.locked():
            self._active.add(self)
            threading.Thread(target=self._run, name=self._name, daemon=True).start()

    def backlog(self) -> int:
        return self._tasks.qsize()

    @classmethod
    def stop_all(cls) -> list[threading.Event]:
        """For the exit. Gives events that are set once the tasks so far have run."""
        cls._stopped = True
        events = []
        for worker in cls._active.copy():
            events.append(threading.Event())
            worker._tasks.put(events[-1].set)
            # A task that is being posted right now must not run.
            worker._tasks.put(threading.Event().wait)
        return events

    def _run(self) -> None:
        while self._running.acquire(blocking=False):
            self._active.add(self)
            while self._run_one():
                pass
            self._active.discard(self)
            self._running.release()
            # Whoever posted just before the release has started no thread.
            if self._tasks.empty():
                return

    def _run_one(self) -> bool:
        try:
            task = self._tasks.get(timeout=_IDLE_SECONDS)
        except queue.Empty:
            return False
        call_logged(task)
        return True

    @classmethod
    def _after_fork(cls) -> None:
        cls._stopped = False
        cls._active.clear()
        for worker in cls._all:
            worker._reset()


def call_logged(function: Callable[..., object], *arguments: object) -> None:
    try:
        function(*arguments)
    except BaseException:  # SystemExit too, which would end the thread without a word
        log.exception("a listener or callback raised an exception")


os.register_at_fork(after_in_child=Worker._after_fork)
