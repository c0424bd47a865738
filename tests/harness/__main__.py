"""Runs one server for tests/harness/launched_server.h, until standard input closes.

    python3 -m tests.harness KIND NODES [NAME=VALUE ...]

A request is a line: a method of the server and its arguments, separated by tabs. The start and
each request get a line in reply: "ok", "missing" or "error", a tab, and the result.
"""

import sys

from . import MissingProgram, start


def reply(outcome: str, result: object = None) -> None:
    text = "" if result is None else str(result).replace("\n", " | ")
    print(f"{outcome}\t{text}", flush=True)


def main(kind: str, nodes: str, *settings: str) -> None:
    try:
        server = start(kind, int(nodes), **dict(each.split("=", 1) for each in settings))
    except Exception as error:
        reply("missing" if isinstance(error, MissingProgram) else "error", error)
        return
    with server:
        reply("ok")
        for line in sys.stdin:
            method, *words = line.rstrip("\n").split("\t")
            arguments = [int(word) if word.isdigit() else word for word in words]
            try:
                reply("ok", getattr(server, method)(*arguments))
            except Exception as error:
                reply("error", error)


if __name__ == "__main__":
    main(*sys.argv[1:])
