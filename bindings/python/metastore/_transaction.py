"""Several changes that apply as one, or not at all."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from . import _library as c
from ._convert import Bytes, c_bytes, c_options, c_text, items_of, name_of, put_flags, stat_of
from ._errors import InvalidArgumentError
from ._future import Future
from ._values import Version, Written

if TYPE_CHECKING:
    from ._writer import Writer


class Transaction:
    """Up to 40 operations. A `with` or `async with` block commits it, unless the block raises.

    Every condition is about the records as they were before the transaction. If one fails, its
    error is raised, with its index in `failed_operation`. Oxia has no transactions.
    """

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._operations: list[tuple[Any, ...]] = []
        self._commit: Future[list[Written | None]] | None = None

    def check(
        self, path: str, *, if_absent: bool = False, if_version: Version | None = None
    ) -> Transaction:
        """Changes nothing. With neither condition, the record must exist."""
        options = c_options(c.IF_ABSENT if if_absent else 0, if_version=if_version)
        return self._add(c.transaction_check, c_text(path), options)

    def put(
        self,
        path: str,
        value: Bytes = b"",
        *,
        if_absent: bool = False,
        if_version: Version | None = None,
        ephemeral: bool = False,
        sequential: bool = False,
    ) -> Transaction:
        value = c_bytes(value)
        options = c_options(put_flags(if_absent, ephemeral, sequential), if_version=if_version)
        return self._add(c.transaction_put, c_text(path), value, len(value), options)

    def delete(self, path: str, *, if_version: Version | None = None) -> Transaction:
        return self._add(c.transaction_delete, c_text(path), c_options(if_version=if_version))

    def commit(self, *, timeout: float | None = None) -> list[Written | None]:
        """Gives the outcome of each put, and None for each check and delete."""
        return self.commit_async(timeout=timeout)._finish()

    def commit_async(self, *, timeout: float | None = None) -> Future[list[Written | None]]:
        self._check_open()
        options = self._writer._write_options(0, timeout, None)
        puts = [add is c.transaction_put for add, *_ in self._operations]
        connection = self._writer._connection
        future = Future(connection, functools.partial(_outcomes_of, puts))
        handle = c.transaction_new()
        try:
            for add, *arguments in self._operations:
                add(handle, *arguments)
            self._commit = future
            c.commit(connection.handle, handle, options, future._receiver())
        finally:
            c.transaction_close(handle)
        return future

    @property
    def results(self) -> list[Written | None]:
        """What the commit gave, as after a `with` block."""
        if self._commit is None:
            raise InvalidArgumentError("the transaction has not been committed")
        return self._commit.result()

    def __enter__(self) -> Transaction:
        return self

    def __exit__(self, raised: object, *_: object) -> None:
        if raised is None and self._commit is None:
            self.commit()

    async def __aenter__(self) -> Transaction:
        return self

    async def __aexit__(self, raised: object, *_: object) -> None:
        if raised is None and self._commit is None:
            await self.commit_async()

    def _add(self, *operation: object) -> Transaction:
        self._check_open()
        self._operations.append(operation)
        return self

    def _check_open(self) -> None:
        if self._commit is not None:
            raise InvalidArgumentError("the transaction was sent already; make another")


def _outcomes_of(puts: list[bool], result: c.Result) -> list[Written | None]:
    return [
        Written(name_of(item), stat_of(item)) if put else None
        for put, item in zip(puts, items_of(result))
    ]
