"""`./dev chaos`: real clusters under faults, with histories checked for linearizability."""

import argparse
import concurrent.futures
import json
import random
import shutil
import sys

from tests import harness as servers
from tests.harness.base import ROOT

from . import rounds

KINDS = ("zookeeper", "oxia", "etcd")


def report(source: str, target: str, minutes: float, seed: int) -> bool:
    folder = ROOT / f"build/chaos/{source}-{target}"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    try:
        summary = rounds.run(source, target, 60 * minutes, seed, folder)
    except (servers.MissingProgram, RuntimeError) as problem:
        print(f"{source} to {target}: FAILED: {problem}\n  see {folder}", flush=True)
        return False
    verdict = f"FAILED: see {folder}" if summary["violations"] else "no violation"
    print(f"{source} to {target}: {verdict}\n  {json.dumps(summary)}", flush=True)
    return not summary["violations"]


def main() -> int:
    parser = argparse.ArgumentParser(prog="./dev chaos", description=__doc__)
    parser.add_argument("--minutes", type=float, default=20, help="of faults in each round")
    parser.add_argument(
        "--seed", type=int, default=random.randrange(10**6), help="picks the faults"
    )
    parser.add_argument(
        "--move",
        nargs=2,
        action="append",
        choices=KINDS,
        metavar=("FROM", "TO"),
        help=f"one round; by default each of {', '.join(KINDS)} moves to the next",
    )
    arguments = parser.parse_args()
    moves = arguments.move or list(zip(KINDS, KINDS[1:] + KINDS[:1], strict=True))
    print(f"seed {arguments.seed}", flush=True)
    with concurrent.futures.ProcessPoolExecutor(len(moves)) as pool:
        running = [
            pool.submit(report, source, target, arguments.minutes, arguments.seed + index)
            for index, (source, target) in enumerate(moves)
        ]
        return 0 if all([each.result() for each in running]) else 1


if __name__ == "__main__":
    sys.exit(main())
