"""Leader election."""

from __future__ import annotations

import functools
from collections.abc import Callable

from . import _library as c
from ._connection import Connection
from ._convert import Bytes, answer, c_bytes, c_options, c_read_options, c_text, c_wait, value_of
from ._future import Closing, Future, Lookup, Opening
from ._locks import warn_of_drop
from ._runtime import Handle, runtime
from ._subscription import Subscription
from ._values import Leadership, Role
from ._writer import Writer

_NO_LEADER = Leadership(Role.NO_LEADER, None, None)


class Candidate(Writer):
    """Stands until it resigns or is dropped, or its `with` block ends. It stands again whenever it
    is deposed, and a migration changes nothing. Its writes are guarded."""

    def __init__(self, connection: Connection, path: str, result: c.Result) -> None:
        self._handle = Handle(result.candidate, c.candidate_close)
        super().__init__(connection, {"candidate": self._handle})
        self.path = path
        self._resigned = False

    def valid_token(self) -> int | None:
        """The fencing token, if this candidate leads at this instant. It does not block."""
        return c.candidate_token(self._handle) or None

    def leadership(self) -> Leadership:
        """The latest view, from memory."""
        return answer(c.candidate_leadership(self._handle), _leadership_of)

    def elected(self, *, timeout: float | None = None) -> int:
        """Waits until this candidate leads, and gives its token.

        Raises LockBusyError after `timeout`, and then still stands.
        """
        return self.elected_async(timeout=timeout)._finish()

    def elected_async(self, *, timeout: float | None = None) -> Future[int]:
        future = Future(self._connection, lambda result: int(result.token))
        options = future._cancellable(c_options())
        c.candidate_elected(self._handle, c_wait(timeout), options, future._receiver())
        return future

    def on_change(
        self, listener: Callable[[Leadership], object] | None = None
    ) -> Subscription[Leadership]:
        """Reports the present view, and then each change. The last one is NO_LEADER."""
        changes = _LeadershipChanges(self._connection, self, _leadership_of, listener)
        changes._start(c.candidate_on_change, self._handle)
        if self._resigned or self._connection.handle is None:
            changes._source_closed()
        return changes

    def resign(self) -> None:
        """Stops leading and standing at once, and returns when its record is gone."""
        self.resign_async()._finish()

    def resign_async(self) -> Future[None]:
        future = Closing(self._connection)
        c.candidate_resign(self._handle, future._receiver())
        self._resigned = True
        self._connection.end_subscriptions(self)
        return future

    def _begin_close(self) -> Future[None]:
        return self.resign_async()

    def __del__(self) -> None:
        ours = runtime.exit_thread is None and self._connection.forks == runtime.forks
        if ours and self._handle and self.leadership().role is not Role.NO_LEADER:
            c.candidate_resign(self._handle, c.NOWHERE)
            warn_of_drop(f"the candidate for {self.path!r} was dropped, which made it resign")

    def __repr__(self) -> str:
        role = self.leadership().role if self._handle else Role.NO_LEADER
        return f"<metastore.Candidate {self.path!r}, {role.name.lower()}>"


class _LeadershipChanges(Subscription[Leadership]):
    """However it ends, but for `close`, it does not leave its listener believing that it leads."""

    _added: Leadership | None = None
    _given: Leadership | None = None

    def _push(self, event: Leadership) -> None:
        if event != self._added:
            self._added = event
            super()._push(event)

    def _take(self) -> Leadership | None:
        """The last event is made here, since one that is being added could overtake it."""
        ended = self._ended
        event = super()._take()
        if event is None and ended and not self._closed:
            self._closed = True
            event = None if self._given == _NO_LEADER else _NO_LEADER
        self._given = event or self._given
        return event

    def _source_closed(self) -> None:
        self._end()
        if self._listener is not None:
            self._connection.listeners.post(self._call_listener)


def _leadership_of(result: c.Result) -> Leadership:
    role = Role(result.state)
    if role is Role.NO_LEADER:
        return _NO_LEADER
    return Leadership(role, value_of(result), result.token or None)


class Election:
    """Names an election. Candidates race for an empty seat, in no order."""

    def __init__(self, connection: Connection, path: str) -> None:
        self._connection = connection
        self.path = path

    def stand(self, value: Bytes = b"") -> Candidate:
        """Returns once the candidate leads or follows. Others see `value` while it leads."""
        future = self._candidacy()
        # The sending is inside, so that Ctrl-C finds the candidacy to undo at any moment.
        try:
            self._send(future, value)
            return future.result()
        except BaseException:
            future._abandon()
            raise

    def stand_async(self, value: Bytes = b"") -> Opening[Candidate]:
        future = self._candidacy()
        self._send(future, value)
        return future

    def leader(self, *, fresh: bool = False, timeout: float | None = None) -> bytes | None:
        """The leader's value, if there is one."""
        return self.leader_async(fresh=fresh, timeout=timeout)._finish()

    def leader_async(
        self, *, fresh: bool = False, timeout: float | None = None
    ) -> Future[bytes | None]:
        options = c_read_options(fresh, timeout)
        future = Lookup(self._connection, value_of)
        c.leader(self._connection.handle, c_text(self.path), options, future._receiver())
        return future

    def observe(
        self, listener: Callable[[Leadership], object] | None = None
    ) -> Subscription[Leadership]:
        """Reports the present view, and then each change, without standing."""
        changes = _LeadershipChanges(self._connection, None, _leadership_of, listener)
        return changes._start_and_wait(c.observe, c_text(self.path))

    def observe_async(
        self, listener: Callable[[Leadership], object] | None = None
    ) -> Opening[Subscription[Leadership]]:
        changes = _LeadershipChanges(self._connection, None, _leadership_of, listener)
        return changes._start_async(c.observe, c_text(self.path))

    def __repr__(self) -> str:
        return f"<metastore.Election {self.path!r}>"

    def _candidacy(self) -> Opening[Candidate]:
        return Opening(self._connection, functools.partial(Candidate, self._connection, self.path))

    def _send(self, future: Opening[Candidate], value: Bytes) -> None:
        value = c_bytes(value)
        c.stand(self._connection.handle, c_text(self.path), value, len(value), future._receiver())
