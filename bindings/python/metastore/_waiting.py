"""Something that happens once, and that threads and coroutines can wait for."""

from __future__ import annotations

import collections
import contextlib
import sys
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, cast

from ._runtime import runtime

if TYPE_CHECKING:
    import asyncio

# A signal that comes just before a thread blocks does not wake it, so the main thread looks again.
_SIGNAL_CHECK_SECONDS = 0.1


class Latch:
    """It has no mutex, so Ctrl-C cannot leave one locked. A waiter adds itself and then looks at
    `_done`, and `_open` does the reverse. Whichever removes the waiter from the list calls it."""

    __slots__ = ("_done", "_waiters")

    def __init__(self) -> None:
        self._done = False
        self._waiters: list[Callable[[], object]] = []

    def _open(self) -> None:
        self._done = True
        while self._waiters:
            try:
                waiter = self._waiters.pop(0)
            except IndexError:
                return
            waiter()

    def _when_done(self, waiter: Callable[[], object]) -> None:
        """It may run on the thread that delivers results, so it must not block."""
        self._waiters.append(waiter)
        if self._done and self._forget(waiter):
            waiter()

    def _forget(self, waiter: Callable[[], object]) -> bool:
        try:
            self._waiters.remove(waiter)
        except ValueError:
            return False
        return True

    def _wait(self, timeout: float | None) -> bool:
        runtime.check_may_wait()
        deadline = time.monotonic() + (threading.TIMEOUT_MAX / 2 if timeout is None else timeout)
        main = threading.current_thread() is threading.main_thread()
        asleep = threading.Lock()
        asleep.acquire()
        try:
            self._when_done(asleep.release)
            while not self._done and (left := deadline - time.monotonic()) > 0:
                asleep.acquire(True, min(left, _SIGNAL_CHECK_SECONDS) if main else left)
        finally:
            if not self._done:
                self._forget(asleep.release)
        return self._done

    async def _wait_in_loop(self, timeout: float | None = None) -> None:
        runtime.check_may_wait()
        mailbox = _Mailbox.of_running_loop()
        woken = mailbox.loop.create_future()
        timer = None if timeout is None else mailbox.loop.call_later(timeout, _wake, woken)

        def waiter() -> None:
            mailbox.post(woken)

        try:
            self._when_done(waiter)
            await woken
        finally:
            if not self._done:
                self._forget(waiter)
            if timer:
                timer.cancel()


def running_loop() -> asyncio.AbstractEventLoop | None:
    if module := sys.modules.get("asyncio"):
        with contextlib.suppress(RuntimeError):
            return cast("asyncio.AbstractEventLoop", module.get_running_loop())
    return None


def _wake(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


class _Mailbox:
    """Wakes an asyncio loop once for a whole batch of results."""

    _of_thread = threading.local()

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self._futures: collections.deque[asyncio.Future[None]] = collections.deque()
        self._scheduled = False

    @classmethod
    def of_running_loop(cls) -> _Mailbox:
        # Programs that do not use asyncio are spared the time that it takes to import.
        import asyncio

        loop = asyncio.get_running_loop()
        mailbox: _Mailbox | None = getattr(cls._of_thread, "mailbox", None)
        if mailbox is None or mailbox.loop is not loop:
            mailbox = cls._of_thread.mailbox = cls(loop)
        return mailbox

    def post(self, future: asyncio.Future[None]) -> None:
        self._futures.append(future)
        if not self._scheduled:
            self._scheduled = True
            with contextlib.suppress(RuntimeError):  # the loop is closed
                self.loop.call_soon_threadsafe(self._empty)

    def _empty(self) -> None:
        self._scheduled = False
        while self._futures:
            _wake(self._futures.popleft())
