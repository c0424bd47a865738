"""Checks arguments and turns them into C's, and turns C's results into Python's."""

from __future__ import annotations

import ctypes
import inspect
import math
from collections.abc import Callable
from typing import Any, TypeVar, Union

from . import _library as c
from ._errors import BY_NUMBER, Error, InternalError, InvalidArgumentError
from ._values import Record, Stat, Version, Written

T = TypeVar("T")
Bytes = Union[bytes, bytearray, memoryview]

LONGEST_SECONDS = 100 * 365 * 24 * 3600
_CALL_OPTIONS_SIZE = ctypes.sizeof(c.CallOptions)


def c_text(text: str, what: str = "the path") -> bytes:
    try:
        encoded = str.encode(text)
    except TypeError:
        raise TypeError(f"{what} must be a str, not {type(text).__name__}") from None
    except UnicodeEncodeError:
        raise InvalidArgumentError(f"{what} has a surrogate, which UTF-8 cannot hold") from None
    if "\0" in text:
        raise InvalidArgumentError(f"{what} has a NUL character; remove it")
    return encoded


def c_bytes(value: Bytes) -> bytes:
    if isinstance(value, (bytes, bytearray, memoryview)):
        return bytes(value)
    advice = "; call .encode() on it" if isinstance(value, str) else ""
    raise TypeError(f"the value must be bytes, not {type(value).__name__}{advice}")


def c_count(count: int, what: str) -> int:
    if not isinstance(count, int):
        raise TypeError(f"{what} must be an int, not {type(count).__name__}")
    if not 1 <= count < 2**31:
        raise InvalidArgumentError(f"{what} is {count}, and must be from 1 to {2**31 - 1:,}")
    return count


def checked_seconds(seconds: float, what: str = "the timeout") -> float:
    if isinstance(seconds, bool) or not isinstance(seconds, (int, float)):
        raise TypeError(f"{what} must be a number of seconds, not {type(seconds).__name__}")
    if not 0 <= seconds <= LONGEST_SECONDS:
        raise InvalidArgumentError(
            f"{what} is {seconds} seconds, and must be from 0 to a hundred years; "
            "leave it out for the default"
        )
    return seconds


def c_timeout(seconds: float | None, what: str = "the timeout") -> int:
    """In C, 0 stands for the default."""
    return 0 if seconds is None else max(1, math.ceil(checked_seconds(seconds, what) * 1000))


def c_wait(seconds: float | None) -> int:
    return c.FOREVER if seconds is None else math.ceil(checked_seconds(seconds) * 1000)


def c_options(
    flags: int = 0, timeout: float | None = None, if_version: Version | None = None
) -> c.CallOptions:
    options = c.CallOptions(_CALL_OPTIONS_SIZE, flags, c_timeout(timeout))
    if isinstance(if_version, Version):
        options.if_version = ctypes.pointer(c.CVersion(if_version.number, if_version.epoch))
    elif if_version is not None:
        raise TypeError(
            f"if_version must be the `version` of a Stat, not {type(if_version).__name__}"
        )
    return options


def c_read_options(fresh: bool, timeout: float | None) -> c.CallOptions | None:
    return c_options(c.FRESH if fresh else 0, timeout) if fresh or timeout is not None else None


def check_listener(listener: object) -> None:
    if not callable(listener):
        raise TypeError(f"a listener must be callable, not {type(listener).__name__}")
    if inspect.iscoroutinefunction(listener):
        raise TypeError("a listener runs on a thread, so it cannot be async; use `async for`")


def put_flags(if_absent: bool, ephemeral: bool, sequential: bool) -> int:
    return (
        (c.IF_ABSENT if if_absent else 0)
        | (c.EPHEMERAL if ephemeral else 0)
        | (c.SEQUENTIAL if sequential else 0)
    )


def text_of(encoded: bytes) -> str:
    return encoded.decode(errors="backslashreplace")


def error_of(result: c.Result) -> Error:
    error = BY_NUMBER.get(result.error, InternalError)(text_of(result.message))
    if result.failed_operation >= 0:
        error.failed_operation = result.failed_operation
    return error


def nothing_of(_: c.Result) -> None:
    return None


def value_of(result: c.Result | c.Item) -> bytes:
    return ctypes.string_at(result.value, result.value_size)


def stat_of(result: c.Result | c.Item) -> Stat:
    return Stat(bytes(result.stat))


def record_of(result: c.Result) -> Record:
    return Record(value_of(result), stat_of(result))


def written_of(result: c.Result) -> Written:
    return Written(result.path.decode(), stat_of(result))


def name_of(item: c.Item) -> str:
    return text_of(ctypes.string_at(item.name, item.name_size))


def items_of(result: c.Result) -> list[c.Item]:
    return result.items[: result.count] if result.count else []


def answer(returned: Any, decode: Callable[[c.Result], T]) -> T:
    """Reads and frees the result of a C function that answers at once."""
    try:
        result = returned.contents
        if result.error:
            raise error_of(result)
        return decode(result)
    finally:
        c.result_free(returned)
