"""One round of `./dev bench python`, in a process of its own. It prints its figures as JSON.

python_client.py metastore|kazoo ADDRESS put|get IN_FLIGHT SECONDS RECORDS
"""

import collections
import json
import sys
import time
from collections.abc import Callable
from typing import Any

VALUE = b"v" * 128
CALLS_BETWEEN_CLOCKS = 100


def load(
    send: Callable[..., Any],
    finish: Callable[[Any], Any],
    calls: list[tuple[Any, ...]],
    width: int,
    seconds: float,
) -> dict[str, float]:
    """Keeps `width` calls in flight, and takes the result of each. An error ends the round."""
    started, cpu = time.perf_counter(), time.process_time()
    in_flight = collections.deque(send(*call) for call in calls[:width])
    count = width
    while time.perf_counter() - started < seconds:
        first = count % len(calls)
        batch = calls[first : first + CALLS_BETWEEN_CLOCKS]
        for call in batch:
            finish(in_flight.popleft())
            in_flight.append(send(*call))
        count += len(batch)
    results = [finish(future) for future in in_flight]
    elapsed, cpu = time.perf_counter() - started, time.process_time() - cpu
    assert all(results)
    return {"per_second": count / elapsed, "cpu_us": cpu / count * 1e6}


def main(name: str, address: str, work: str, width: str, seconds: str, records: str) -> None:
    value = (VALUE,) if work == "put" else ()
    calls = [(f"/peer/{n}", *value) for n in range(int(records))]
    if name == "kazoo":
        from kazoo.client import KazooClient
        from kazoo.handlers.threading import AsyncResult

        kazoo = KazooClient(address, timeout=30)
        kazoo.start()
        send = kazoo.set_async if value else kazoo.get_async
        figures = load(send, AsyncResult.get, calls, int(width), float(seconds))
        kazoo.stop()
    else:
        import metastore

        with metastore.connect(f"zk://{address}") as store:
            send = store.put_async if value else store.get_async
            figures = load(send, metastore.Future.result, calls, int(width), float(seconds))
    print(json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
