"""What a store shares with its calls, locks and subscriptions, each of which keeps it open."""

from __future__ import annotations

import weakref
from typing import Any

from . import _library as c
from ._future import Closing
from ._runtime import Handle, runtime, subscriptions
from ._worker import Worker

#: For the exit, by id. A plain dict can be copied while other threads change it.
connections: dict[int, weakref.ref[Connection]] = {}


class Connection:
    def __init__(self, address: int, max_pending_events: int) -> None:
        #: None once it is closed, which the C API answers with its error for that.
        self.handle: Handle | None = Handle(address, c.close)
        self.forks = runtime.forks
        self.listeners = Worker("metastore-listeners")
        self.max_pending_events = max_pending_events
        key, forget = id(self), connections.pop
        connections[key] = weakref.ref(self, lambda _: forget(key, None))

    def close(self) -> Closing:
        closing = Closing(self)
        closing._when_done(self._let_go)
        c.shutdown(self.handle, closing._receiver())
        return closing

    def end_subscriptions(self, source: object) -> None:
        """Ends those of one candidate or configuration, or with this connection all."""
        for reference in subscriptions.copy().values():
            if (each := reference()) and source in (each._connection, each._source):
                each._source_closed()

    def __reduce__(self) -> Any:
        raise TypeError("what comes from a store cannot be pickled; connect in each process")

    def _let_go(self) -> None:
        self.handle = None
        self.end_subscriptions(self)
