"""Settings that change while a service runs."""

from __future__ import annotations

from collections.abc import Callable, ItemsView, Iterator, KeysView, Mapping

from . import _library as c
from ._connection import Connection
from ._convert import answer, c_text, items_of, name_of, nothing_of, text_of, value_of
from ._errors import NotFoundError
from ._future import Future, Opening, Resource
from ._runtime import Handle
from ._subscription import Subscription
from ._values import ConfigSnapshot


class Config(Resource):
    """Overrides, kept in one record, over base values. Reads answer from memory, during an outage
    too, and never go back to an older state."""

    def __init__(self, connection: Connection, path: str, result: c.Result) -> None:
        self._handle: Handle | None = Handle(result.config, c.config_close)
        self._connection = connection
        self.path = path

    def __getitem__(self, key: str) -> str:
        if (value := self.get(key)) is None:
            raise KeyError(key)
        return value

    def __contains__(self, key: str) -> bool:
        return self.get(key) is not None

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __repr__(self) -> str:
        return f"<metastore.Config {self.path!r}>"

    def keys(self) -> KeysView[str]:
        return self.snapshot().values.keys()

    def items(self) -> ItemsView[str, str]:
        """Those of one snapshot."""
        return self.snapshot().values.items()

    def get(self, key: str, default: str | None = None) -> str | None:
        try:
            return text_of(answer(c.config_get(self._handle, c_text(key, "the key")), value_of))
        except NotFoundError:
            return default

    def snapshot(self) -> ConfigSnapshot:
        return answer(c.config_snapshot(self._handle), _snapshot_of)

    def set(self, key: str, value: str) -> None:
        """Overrides one key for all clients. After that this object shows the change."""
        self.set_async(key, value)._finish()

    def set_async(self, key: str, value: str) -> Future[None]:
        future = Future(self._connection, nothing_of)
        setting = c_text(key, "the key"), c_text(value, "a setting's value")
        c.config_set(self._handle, *setting, future._receiver())
        return future

    def unset(self, key: str) -> None:
        """Removes an override, if there is one, so that the base value returns."""
        self.unset_async(key)._finish()

    def unset_async(self, key: str) -> Future[None]:
        future = Future(self._connection, nothing_of)
        c.config_unset(self._handle, c_text(key, "the key"), future._receiver())
        return future

    def refresh(self) -> None:
        """Catches up with every change that any client had completed before the call."""
        self.refresh_async()._finish()

    def refresh_async(self) -> Future[None]:
        future = Future(self._connection, nothing_of)
        c.config_refresh(self._handle, future._receiver())
        return future

    def on_change(
        self, listener: Callable[[ConfigSnapshot], object] | None = None
    ) -> Subscription[ConfigSnapshot]:
        """Reports the present settings, and then each change. Quick ones may come as one."""
        changes = Subscription(self._connection, self, _snapshot_of, listener)
        return changes._start(c.config_on_change, self._connection.handle and self._handle)

    def close(self) -> None:
        """Stops following the record."""
        self._begin_close()

    def _begin_close(self) -> None:
        self._handle = None
        self._connection.end_subscriptions(self)


def open_config(connection: Connection, path: str, base: Mapping[str, str]) -> Opening[Config]:
    pairs = [(c_text(key, "a key"), c_text(base[key], f"the value of {key!r}")) for key in base]
    settings = (c.Setting * len(pairs))(*(c.Setting(*pair) for pair in pairs))
    future = Opening(connection, lambda result: Config(connection, path, result))
    c.config_open(connection.handle, c_text(path), settings, len(pairs), future._receiver())
    return future


def _snapshot_of(result: c.Result) -> ConfigSnapshot:
    items = {name_of(item): item for item in items_of(result)}
    values = {
        key: text_of(value_of(item))
        for key, item in items.items()
        if not item.flags & c.ITEM_REMOVED
    }
    return ConfigSnapshot(
        values,
        {key: value for key, value in values.items() if items[key].flags & c.ITEM_OVERRIDDEN},
        result.generation,
        text_of(result.message) or None,
        frozenset(key for key, item in items.items() if item.flags & c.ITEM_CHANGED),
    )
