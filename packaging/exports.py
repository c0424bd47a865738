"""Decides what the shared library exports, and lists what it does export.

    exports.py script NM ARCHIVE...    prints the version script for a library of these archives
    exports.py list LIBRARY            prints its exports, as packaging/exports.txt has them

The script names each symbol. Patterns would also let out every inline function and template that
the compiler happened to emit, and those differ from one build to the next.
"""

import re
import subprocess
import sys

VERSION = "METASTORE_1"

# What the inline functions and templates of the public headers call.
FOR_HEADERS = (
    "AbortOnUsedFuture",
    "BrokenPromise",
    "CacheCore",
    "CallbacksOf",
    "CheckJsonDepth",
    "CurrentExceptionAsStatus",
    "FutureCore",
    "InheritedByFork",
    "TableCore",
)
# What the library `metastore-suites` calls.
FOR_SUITES = ("FindScheme", "IsWithin", "JoinPath", "NameOf", "ParentOf", "SequentialPath")

# Public names begin with a capital, which the namespaces `internal` and `wire` do not. A nested
# `Owner` is the hidden part of a handle.
FUNCTION = re.compile(
    r"metastore_\w+$"
    r"|metastore::(testing::)?(?!\w+::Owner::)([A-Z]|operator)"
    rf"|metastore::internal::({'|'.join(FOR_HEADERS + FOR_SUITES)})\b"
)
# The classes that a program derives from. Only Backend has virtual functions in the library, so a
# program makes its own vtables for the others.
CLASS_DATA = re.compile(
    r"typeinfo (name )?for metastore::(Backend|BackendListener|EventLoop|Executor)$"
    r"|vtable for metastore::Backend$"
)


def symbols(*command: str) -> list[tuple[str, str]]:
    """The kind and the name of each symbol that nm prints, in the order of their table."""
    output = subprocess.check_output([*command, "--defined-only", "--no-sort"], text=True)
    return re.findall(r"^[0-9a-f]+ (\S) (.*)$", output, re.MULTILINE)


def version_script(nm: str, *archives: str) -> str:
    command = [nm, "--extern-only", *archives]
    exported = {
        mangled
        for (kind, mangled), (_, name) in zip(
            symbols(*command), symbols(*command, "--demangle"), strict=True
        )
        if (kind in "TDBR" and FUNCTION.match(name)) or CLASS_DATA.match(name)
    }
    lines = "".join(f"    {name};\n" for name in sorted(exported))
    return f"{VERSION} {{\n  global:\n{lines}  local:\n    *;\n}};\n"


def readable(name: str) -> str:
    """Leaves out what depends on the system, and what a header would not spell out."""
    name = re.sub(r"@.*|\[abi:cxx11\]|__cxx11::", "", name)
    name = re.sub(r"absl::(debian\d+|lts_\d+)::", "absl::", name)
    name = re.sub(
        r"basic_(\w+)<char, std::char_traits<char>(, std::allocator<char>)? >", r"\1", name
    )
    return name.replace(" >", ">").replace("metastore::", "")


def exports(library: str) -> list[str]:
    names = {readable(name) for _, name in symbols("nm", "--dynamic", "--demangle", library)}
    return sorted(names - {VERSION})


if __name__ == "__main__":
    if sys.argv[1] == "script":
        print(version_script(*sys.argv[2:]), end="")
    else:
        print(*exports(sys.argv[2]), sep="\n")
