"""Opening a store."""

from __future__ import annotations

import ctypes
import logging
import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, TypedDict

from . import _library as c
from . import _process
from ._connection import Connection
from ._convert import answer, c_count, c_text, c_timeout
from ._future import Opening
from ._runtime import LOG_TAG, library_log, runtime
from ._store import Store
from ._values import Capability, Credentials

if TYPE_CHECKING:
    from typing_extensions import Unpack

_process.install()


class StoreOptions(TypedDict, total=False):
    timeout: float | None
    session_timeout: float | None
    name: str | None
    read_only: bool
    credentials: Credentials | Mapping[str, Credentials] | None
    credentials_file: str | os.PathLike[str] | None
    require: Capability
    max_pending_calls: int
    max_pending_bytes: int
    max_pending_events: int


def connect(url: str, **options: Unpack[StoreOptions]) -> Store:
    """Opens the store at `url`, such as "zk://h1:2181/app" or "memory:", and waits for a session.

    timeout           the deadline of each call that names none, and of this one; by default 30
    session_timeout   how long locks and ephemeral records outlive a silent client; by default 30
    name              labels this client for operators
    read_only         refuse writes with ReadOnlyError
    credentials       those for `url`, or a mapping from endpoints such as "oxia://h:6648" to theirs
    credentials_file  more of them, read again for each session
    require           capabilities without which the store refuses calls, and blocks a migration
    max_pending_calls, max_pending_bytes   past these, calls raise OverloadedError
    max_pending_events                     a watch that falls this far behind gets one RESYNC
    """
    return connect_async(url, **options)._finish()


def connect_async(url: str, **options: Unpack[StoreOptions]) -> Opening[Store]:
    if unknown := sorted(options.keys() - StoreOptions.__annotations__.keys()):
        known = ", ".join(StoreOptions.__annotations__)
        raise TypeError(f"there is no option {unknown[0]!r}; the options are {known}")
    given = _c_store_options(options)
    connection = answer(
        c.open_store(c_text(url, "the URL"), given),
        lambda result: Connection(result.store, given.max_pending_events),
    )
    future = Opening(connection, lambda _: Store(connection, url), undo=connection.close)
    c.ready(connection.handle, future._receiver())
    return future


def _c_store_options(options: StoreOptions) -> c.Options:
    credentials = [c.Credential(*each) for each in _c_credentials(options.get("credentials"))]
    credentials_file = os.fspath(options.get("credentials_file") or "")
    return c.Options(
        size=ctypes.sizeof(c.Options),
        timeout_ms=c_timeout(options.get("timeout")),
        session_timeout_ms=c_timeout(options.get("session_timeout"), "the session timeout"),
        name=c_text(options.get("name") or "", "the name"),
        credentials=(c.Credential * len(credentials))(*credentials),
        credential_count=len(credentials),
        credentials_file=c_text(credentials_file, "the file's name"),
        required_capabilities=Capability(options.get("require", 0)).value,
        max_pending_calls=c_count(options.get("max_pending_calls", 100_000), "max_pending_calls"),
        max_pending_bytes=c_count(options.get("max_pending_bytes", 2**28), "max_pending_bytes"),
        max_pending_events=c_count(
            options.get("max_pending_events", 100_000), "max_pending_events"
        ),
        log_context=LOG_TAG,
        log_queue=runtime.queue or runtime.start(),
        log_level=c.LOG_DEBUG if library_log.isEnabledFor(logging.DEBUG) else c.LOG_INFO,
        read_only=bool(options.get("read_only")),
    )


def _c_credentials(
    given: Credentials | Mapping[str, Credentials] | None,
) -> Iterator[tuple[bytes | None, bytes, bytes]]:
    entries: list[tuple[bytes | None, object]] = []
    if isinstance(given, Mapping):
        entries = [(c_text(endpoint, "an endpoint"), each) for endpoint, each in given.items()]
    elif given is not None:
        entries = [(None, given)]
    for endpoint, credentials in entries:
        if not isinstance(credentials, Credentials):
            raise TypeError("credentials must be a Credentials, or map endpoints to those")
        for key, value in vars(credentials).items():
            if value:
                text = os.fspath(value) if isinstance(value, os.PathLike) else value
                yield endpoint, key.encode(), c_text("true" if value is True else text, key)
