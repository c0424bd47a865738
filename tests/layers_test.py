"""Includes follow the layers, and public headers expose no backend's library."""

import re
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

# What each layer may include, besides itself.
MAY_USE = {
    "core": set(),
    "backends": {"core"},
    "server": {"backends", "core"},
    "migration": {"core"},
    "locks": {"core"},
    "recipes": {"locks", "core"},
    "admin": {"locks", "migration", "core"},
    "capi": {"recipes", "locks", "core"},
}
# Public headers belong to the layer with a source of the same name, and otherwise to core.
EXCEPTIONS = {"metastore": "top", "ensemble": "backends", "c": "capi"}
BACKEND_LIBRARY = re.compile(r"^(grpc|google/|zookeeper|rocksdb/)|\.pb\.h$")
ALLOWED_IN_PUBLIC = re.compile(
    r"(metastore/|absl/|(boost/)?asio/|nlohmann/|prometheus/).*|[a-z_]+|std[a-z]+\.h"
)


def includes(file):
    return re.findall(r'^\s*#\s*include\s*[<"](.*)[>"]', file.read_text(), re.MULTILINE)


def layer_of(name):
    """The folder that a file or an include belongs to; None for another project's header."""
    parts = Path(name.removeprefix("include/")).parts
    if parts[0] != "metastore":
        return parts[0] if (ROOT / name).is_file() else None
    if len(parts) > 2:
        return parts[1]
    stem = Path(name).stem
    owners = [layer for layer in MAY_USE if (ROOT / layer / f"{stem}.cc").exists()]
    return EXCEPTIONS.get(stem) or next(iter(owners), "core")


def violations(name, included):
    layer = layer_of(name)
    for header in included:
        if name.startswith("include/") and not ALLOWED_IN_PUBLIC.fullmatch(header):
            yield f"{name} exposes {header}"
        elif layer not in ("backends", "server") and BACKEND_LIBRARY.search(header):
            yield f"{name} uses a backend's library, {header}"
        elif layer in MAY_USE and layer_of(header) not in {None, layer, *MAY_USE[layer]}:
            yield f"{name} ({layer}) includes {header} ({layer_of(header)})"


class LayersTest(unittest.TestCase):
    def test_every_include_follows_the_layers(self):
        folders = [*MAY_USE, "include", "cli", "examples"]
        files = [f for d in folders for f in (ROOT / d).rglob("*") if f.suffix in (".h", ".cc")]
        self.assertGreater(len(files), 50)
        found = [v for f in files for v in violations(str(f.relative_to(ROOT)), includes(f))]
        self.assertEqual(found, [])

    def test_each_kind_of_violation_is_noticed(self):
        for name, header in [
            ("core/text.cc", "metastore/resource_lock.h"),
            ("core/text.cc", "backends/schemes.h"),
            ("core/text.cc", "rocksdb/db.h"),
            ("include/metastore/store.h", "metastore/config.h"),
            ("include/metastore/store.h", "core/store_core.h"),
            ("include/metastore/ensemble.h", "zookeeper/zookeeper.h"),
        ]:
            self.assertTrue(list(violations(name, [header])), (name, header))
