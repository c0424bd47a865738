"""The writes that a store, a lock and a candidate all offer."""

from __future__ import annotations

from . import _library as c
from ._connection import Connection
from ._convert import Bytes, c_bytes, c_options, c_text, nothing_of, put_flags, written_of
from ._errors import FencedError
from ._future import Future, Resource
from ._runtime import Handle
from ._transaction import Transaction
from ._values import Version, Written


class Writer(Resource):
    """The writes of a lock or a candidate are guarded: the server applies them only while that is
    held or leads. Otherwise they raise FencedError.

    Writes to one path apply in the order of their calls. Any write can raise ReadOnlyError, and
    OutcomeUnknownError if it was sent and not answered.
    """

    def __init__(self, connection: Connection, guard: dict[str, Handle]) -> None:
        """`guard` is the field of the C options that names the lock or candidate, if any."""
        self._connection = connection
        self._guard = guard

    def put(
        self,
        path: str,
        value: Bytes = b"",
        *,
        if_absent: bool = False,
        if_version: Version | None = None,
        ephemeral: bool = False,
        sequential: bool = False,
        timeout: float | None = None,
    ) -> Written:
        """Writes a record, and the parents that it needs.

        Raises BadVersionError unless `if_absent` or `if_version` holds. An `ephemeral` record is
        deleted when the session ends. A `sequential` one gets ten rising digits after its path.
        """
        return self.put_async(
            path,
            value,
            if_absent=if_absent,
            if_version=if_version,
            ephemeral=ephemeral,
            sequential=sequential,
            timeout=timeout,
        )._finish()

    def put_async(
        self,
        path: str,
        value: Bytes = b"",
        *,
        if_absent: bool = False,
        if_version: Version | None = None,
        ephemeral: bool = False,
        sequential: bool = False,
        timeout: float | None = None,
    ) -> Future[Written]:
        if type(value) is not bytes:
            value = c_bytes(value)
        options = None
        plain = if_version is None and timeout is None
        if not plain or if_absent or ephemeral or sequential or self._guard:
            flags = put_flags(if_absent, ephemeral, sequential)
            options = self._write_options(flags, timeout, if_version)
        connection = self._connection
        future = Future(connection, written_of)
        c.put(connection.handle, c_text(path), value, len(value), options, future._receiver())
        return future

    def delete(
        self, path: str, *, if_version: Version | None = None, timeout: float | None = None
    ) -> None:
        """Raises NotFoundError, BadVersionError or NotEmptyError."""
        self.delete_async(path, if_version=if_version, timeout=timeout)._finish()

    def delete_async(
        self, path: str, *, if_version: Version | None = None, timeout: float | None = None
    ) -> Future[None]:
        options = self._write_options(0, timeout, if_version)
        future = Future(self._connection, nothing_of)
        c.delete(self._connection.handle, c_text(path), options, future._receiver())
        return future

    def delete_tree(self, path: str) -> None:
        """Deletes a record and all below it, and not atomically: after an error, part may be gone.

        Raises NotFoundError if there was nothing, and NotEmptyError if a child came meanwhile.
        """
        self.delete_tree_async(path)._finish()

    def delete_tree_async(self, path: str) -> Future[None]:
        options = self._write_options(0, None, None)
        future = Future(self._connection, nothing_of)
        c.delete_tree(self._connection.handle, c_text(path), options, future._receiver())
        return future

    def transaction(self) -> Transaction:
        return Transaction(self)

    def _write_options(
        self, flags: int, timeout: float | None, if_version: Version | None
    ) -> c.CallOptions:
        options = c_options(flags, timeout, if_version)
        for field, handle in self._guard.items():
            # In C, NULL would make the write an unguarded one.
            if not handle:
                raise FencedError(f"the write was refused: its {field} was garbage-collected")
            setattr(options, field, handle)
        return options
