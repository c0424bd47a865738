"""The Python half of move_test.py: worker.py URL NAME

It counts under a mutex, and stands for election unless the setting "resting" is its name. Each line
that it prints is WHAT TOKEN START END COUNT, with times in nanoseconds:

    held                   it had the mutex from START to END, and raised the count to COUNT
    leads, follows, rests  so it was at some moment between START and END
"""

import sys
import time

import metastore


def count(store: metastore.Store) -> None:
    with store.mutex("/mutex").lock() as held:
        start, token = time.monotonic_ns(), held.valid_token() or 0
        number = int(store.get("/count", fresh=True).value) + 1
        time.sleep(0.005)
        held.put("/count", b"%d" % number)
        print("held", token, start, time.monotonic_ns(), number, flush=True)


def main(url: str, name: str) -> None:
    with metastore.connect(url) as store, store.config("/config") as config:
        candidate = None
        end = time.monotonic() + 300
        while time.monotonic() < end:
            count(store)
            if config.get("resting") != name:
                candidate = candidate or store.election("/leader").stand(name.encode())
            elif candidate:
                candidate.resign()
                candidate = None
            start = time.monotonic_ns()
            token = (candidate.valid_token() if candidate else None) or 0
            what = "leads" if token else "follows" if candidate else "rests"
            print(what, token, start, time.monotonic_ns(), 0, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
