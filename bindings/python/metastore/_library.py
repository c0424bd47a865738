"""Loads libmetastore, and declares the parts of metastore/c.h that the package uses."""

from __future__ import annotations

import ctypes
import os
import struct
from ctypes import POINTER, c_char_p, c_int, c_int32, c_int64, c_size_t, c_uint32, c_uint64
from ctypes import c_void_p as Address
from typing import Any

SONAME = "libmetastore.so.1"
API_VERSION = 1
FOREVER = 2**63 - 1

FRESH, IF_ABSENT, EPHEMERAL, SEQUENTIAL, TAKEOVER = 1, 2, 4, 8, 16
STAT_EPHEMERAL, STAT_CREATED_BY_SELF, STAT_IN_THIS_SESSION = 1, 2, 4
ITEM_HOLDS, ITEM_OVERRIDDEN, ITEM_CHANGED, ITEM_REMOVED = 1, 2, 4, 8
LOG_DEBUG, LOG_INFO = -1, 0


class CVersion(ctypes.Structure):
    _fields_ = [("number", c_int64), ("epoch", c_uint32)]


class CStat(ctypes.Structure):
    _fields_ = [
        ("version", CVersion),
        ("revision", c_int64),
        ("session", c_uint64),
        ("created_ms", c_int64),
        ("modified_ms", c_int64),
        ("flags", c_uint32),
    ]


class Item(ctypes.Structure):
    _fields_ = [
        ("name", Address),
        ("name_size", c_size_t),
        ("value", Address),
        ("value_size", c_size_t),
        ("stat", CStat),
        ("flags", c_uint32),
    ]


class Result(ctypes.Structure):
    _fields_ = [
        ("context", c_size_t),
        ("error", c_int32),
        ("state", c_int32),
        ("message", c_char_p),
        ("path", c_char_p),
        ("value", Address),
        ("value_size", c_size_t),
        ("stat", CStat),
        ("items", POINTER(Item)),
        ("count", c_size_t),
        ("token", c_int64),
        ("generation", c_uint64),
        ("failed_operation", c_int32),
        ("cause", c_int32),
        ("capabilities", c_uint64),
        ("store", Address),
        ("lock", Address),
        ("candidate", Address),
        ("config", Address),
        ("subscription", Address),
    ]


# The context, error, path, value, value_size and stat of a Result: all that a put or a get needs.
# Unpacking these is several times faster than reading the fields of the structure.
RESULT_HEAD = struct.Struct(
    f"Ni{Result.path.offset - Result.state.offset}xPPN"
    f"{Result.stat.offset - Result.value_size.offset - Result.value_size.size}x"
    f"{Result.stat.size}s{ctypes.sizeof(Result) - Result.items.offset}x"
)
# A metastore_receiver_t: a callback, a context and a queue.
RECEIVER = struct.Struct("PPP")
NOWHERE = RECEIVER.pack(0, 0, 0)


class CallOptions(ctypes.Structure):
    _fields_ = [
        ("size", c_size_t),
        ("flags", c_uint64),
        ("timeout_ms", c_int64),
        ("if_version", POINTER(CVersion)),
        ("lock", Address),
        ("candidate", Address),
        ("cancel", Address),
    ]


class Credential(ctypes.Structure):
    _fields_ = [("endpoint", c_char_p), ("key", c_char_p), ("value", c_char_p)]


class Setting(ctypes.Structure):
    _fields_ = [("key", c_char_p), ("value", c_char_p)]


class Options(ctypes.Structure):
    _fields_ = [
        ("size", c_size_t),
        ("timeout_ms", c_int64),
        ("session_timeout_ms", c_int64),
        ("name", c_char_p),
        ("credentials", POINTER(Credential)),
        ("credential_count", c_size_t),
        ("credentials_file", c_char_p),
        ("required_capabilities", c_uint64),
        ("max_pending_calls", c_size_t),
        ("max_pending_bytes", c_size_t),
        ("max_pending_events", c_size_t),
        ("log_callback", Address),
        ("log_context", Address),
        ("log_queue", Address),
        ("log_level", c_int32),
        ("read_only", c_int32),
    ]


def _load() -> tuple[ctypes.CDLL, ctypes.PyDLL]:
    name = os.environ.get("METASTORE_LIBRARY") or SONAME
    advice = (
        "Install the Debian package libmetastore1 of this release or a later one (`./dev package` "
        "in metastore's source makes it), or set METASTORE_LIBRARY to the path of a built "
        f"{SONAME}."
    )
    try:
        library = ctypes.CDLL(name)
    except OSError as error:
        raise ImportError(f"metastore cannot load its C library: {error}. {advice}") from None
    if getattr(library, "metastore_api_version", int)() < API_VERSION:
        raise ImportError(f"{name} is too old for this package, or is no libmetastore. {advice}")
    return library, ctypes.PyDLL(name)


_WITHOUT_GIL, _WITH_GIL = _load()


def _declare(library: ctypes.CDLL, name: str, returns: Any, *arguments: Any) -> Any:
    function = library[f"metastore_{name}"]
    function.restype, function.argtypes = returns, arguments
    return function


def _blocking(name: str, returns: Any, *arguments: Any) -> Any:
    return _declare(_WITHOUT_GIL, name, returns, *arguments)


def _quick(name: str, returns: Any, *arguments: Any) -> Any:
    """It never waits, so it keeps the GIL, which a busy program would be slow to give back."""
    return _declare(_WITH_GIL, name, returns, *arguments)


def _call(name: str, *arguments: Any) -> Any:
    """Takes a handle first and a packed receiver last, so it returns at once."""
    return _quick(name, None, Address, *arguments, c_char_p)


_RESULT = POINTER(Result)
_OPTIONS = POINTER(CallOptions)
_VALUE = (c_char_p, c_size_t)

result_free = _quick("result_free", c_int, _RESULT)
queue_new = _quick("queue_new", Address)
queue_take = _blocking("queue_take", c_size_t, Address, _RESULT, c_size_t, c_size_t, c_int64)
queue_close = _blocking("queue_close", None, Address)
subscription_close = _blocking("subscription_close", None, Address)

open_store = _blocking("open", _RESULT, c_char_p, POINTER(Options))
ready = _call("ready")
info = _call("info")
shutdown = _call("shutdown")
close = _blocking("close", None, Address)
on_session_event = _quick("on_session_event", _RESULT, Address, c_char_p)

get = _call("get", c_char_p, _OPTIONS)
exists = _call("exists", c_char_p, _OPTIONS)
children = _call("children", c_char_p, _OPTIONS)
put = _call("put", c_char_p, *_VALUE, _OPTIONS)
delete = _call("delete", c_char_p, _OPTIONS)
delete_tree = _call("delete_tree", c_char_p, _OPTIONS)
watch = _call("watch", c_char_p, c_char_p)

transaction_new = _quick("transaction_new", Address)
transaction_check = _quick("transaction_check", None, Address, c_char_p, _OPTIONS)
transaction_put = _quick("transaction_put", None, Address, c_char_p, *_VALUE, _OPTIONS)
transaction_delete = _quick("transaction_delete", None, Address, c_char_p, _OPTIONS)
transaction_close = _quick("transaction_close", None, Address)
commit = _call("commit", Address, _OPTIONS)

cancel_new = _quick("cancel_new", Address)
cancel_request = _blocking("cancel_request", None, Address)
cancel_close = _quick("cancel_close", None, Address)
lock_exclusive = _call("lock_exclusive", c_char_p, c_int64, _OPTIONS)
lock_shared = _call("lock_shared", c_char_p, c_int64, _OPTIONS)
lock_permit = _call("lock_permit", c_char_p, c_int, c_int64, _OPTIONS)
lock_resource = _call("lock_resource", c_char_p, *_VALUE, c_int64, _OPTIONS)
contenders = _call("contenders", c_char_p)
lock_state = _quick("lock_state", c_int, Address)
lock_token = _quick("lock_token", c_int64, Address)
lock_on_change = _quick("lock_on_change", _RESULT, Address, c_char_p)
lock_update = _call("lock_update", *_VALUE)
lock_release = _call("lock_release")
lock_close = _blocking("lock_close", None, Address)

stand = _call("stand", c_char_p, *_VALUE)
leader = _call("leader", c_char_p, _OPTIONS)
observe = _call("observe", c_char_p, c_char_p)
candidate_token = _quick("candidate_token", c_int64, Address)
candidate_leadership = _quick("candidate_leadership", _RESULT, Address)
candidate_on_change = _quick("candidate_on_change", _RESULT, Address, c_char_p)
candidate_elected = _call("candidate_elected", c_int64, _OPTIONS)
candidate_resign = _call("candidate_resign")
candidate_close = _blocking("candidate_close", None, Address)

config_open = _call("config_open", c_char_p, POINTER(Setting), c_size_t)
config_get = _quick("config_get", _RESULT, Address, c_char_p)
config_snapshot = _quick("config_snapshot", _RESULT, Address)
config_on_change = _quick("config_on_change", _RESULT, Address, c_char_p)
config_set = _call("config_set", c_char_p, c_char_p)
config_unset = _call("config_unset", c_char_p)
config_refresh = _call("config_refresh")
config_close = _blocking("config_close", None, Address)
