"""Runs the GoogleTest programs of a build folder and the Python tests, and adds up the results."""

import argparse
import collections
import concurrent.futures
import contextlib
import dataclasses
import fnmatch
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MIN_TIMEOUT_SECONDS = 600


@dataclasses.dataclass
class Program:
    """Writes a report in GoogleTest's JSON format to the file that $GTEST_OUTPUT names."""

    name: str
    command: list[str]
    env: dict[str, str] = dataclasses.field(default_factory=dict)
    folder: Path = ROOT
    timeout: float = MIN_TIMEOUT_SECONDS


@dataclasses.dataclass
class Outcome:
    passed: list[str] = dataclasses.field(default_factory=list)
    failed: list[str] = dataclasses.field(default_factory=list)
    skipped: list[str] = dataclasses.field(default_factory=list)

    def __str__(self) -> str:
        return f"{len(self.passed)} passed, {len(self.failed)} failed, {len(self.skipped)} skipped"


def gtest_programs(build: Path) -> list[Program]:
    tests = json.loads((build / "meson-info/intro-tests.json").read_text())
    return [
        Program(
            test["name"],
            test["cmd"],
            test["env"],
            Path(test["workdir"] or build),
            max(test["timeout"], MIN_TIMEOUT_SECONDS),
        )
        for test in tests
    ]


def python_programs(installed: bool) -> list[Program]:
    files = sorted(str(file.relative_to(ROOT)) for file in ROOT.glob("tests/**/*_test.py"))
    runner = [sys.executable, "-m", "tools.unittest_main"]
    # These compile as they go, so they come first and get more time.
    slow = [file for file in files if file.startswith("tests/installed/")]
    programs = [Program(file, [*runner, file], timeout=1800) for file in slow if installed]
    return programs + [Program(file, [*runner, file]) for file in files if file not in slow]


def judge(report: str, problem: str | None) -> Outcome:
    """`problem` says how the program ended, if not well. That is a failure even without a case."""
    outcome = Outcome()
    for suite in json.loads(report)["testsuites"] if report else []:
        for case in suite["testsuite"]:
            name = f"{suite['name']}.{case['name']}"
            if case.get("failures"):
                outcome.failed.append(name)
            elif case["result"] == "COMPLETED":
                outcome.passed.append(name)
            else:
                outcome.skipped.append(name)
    if not outcome.failed and (problem or not (outcome.passed or outcome.skipped)):
        outcome.failed.append(f"the program {problem or 'ran no test'}")
    return outcome


class Runner:
    def __init__(self, logs: Path) -> None:
        self._logs = logs
        self._running: set[int] = set()

    def run(self, program: Program) -> Outcome:
        log = self._logs / (program.name.replace("/", "_") + ".log")
        started = time.monotonic()
        with tempfile.TemporaryDirectory(prefix="metastore-", ignore_cleanup_errors=True) as temp:
            report = Path(temp, "report.json")
            # Whatever a killed program leaves in $TMPDIR goes with this folder.
            env = {**os.environ, **program.env, "GTEST_OUTPUT": f"json:{report}", "TMPDIR": temp}
            problem = self._execute(program, env, log)
            outcome = judge(report.read_text(errors="replace") if report.exists() else "", problem)
        text = f"{program.name}: {outcome} ({time.monotonic() - started:.0f} s)"
        if outcome.failed:
            text = f"{excerpt(log.read_text(errors='replace'))}\nThe whole log is {log}\n{text}"
        print(text, flush=True)
        return outcome

    def interrupt(self) -> None:
        for group in list(self._running):
            _kill_group(group)

    def _execute(self, program: Program, env: dict[str, str], log: Path) -> str | None:
        with log.open("wb") as output:
            try:
                process = subprocess.Popen(
                    program.command,
                    cwd=program.folder,
                    env=env,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                )
            except OSError as error:
                return f"did not start: {error}"
        self._running.add(process.pid)
        try:
            code = process.wait(program.timeout)
        except subprocess.TimeoutExpired:
            return f"timed out after {program.timeout} s"
        finally:
            _kill_group(process.pid)
            process.wait()
            self._running.discard(process.pid)
        if code < 0:
            return f"crashed with {signal.Signals(-code).name}"
        return f"exited with code {code}" if code else None


def _kill_group(group: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)


def excerpt(log: str) -> str:
    """The end of a log, without the tests that passed."""
    lines: list[str] = []
    for line in log.splitlines():
        if line.startswith("[       OK ]") and lines and lines[-1].startswith("[ RUN      ]"):
            lines.pop()
        elif line and not line.startswith("[----------]") and not line.endswith(" ... ok"):
            lines.append(line)
    return "\n".join(lines[-150:])


def allowed_skips(text: str) -> list[str]:
    """The patterns in a list of skips, whose lines are "PATTERN  # REASON"."""
    patterns = []
    for line in text.splitlines():
        pattern, _, reason = (part.strip() for part in line.partition("#"))
        if pattern and not reason:
            raise ValueError(f"the skip {pattern!r} needs a reason, after #")
        patterns += [pattern] if pattern else []
    return patterns


def fail_unlisted_skips(total: Outcome, patterns: list[str]) -> Outcome:
    listed = [n for n in total.skipped if any(fnmatch.fnmatchcase(n, each) for each in patterns)]
    unlisted = [f"{n}: skipped, and not on the list" for n in total.skipped if n not in listed]
    return Outcome(total.passed, total.failed + unlisted, listed)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("words", nargs="*", help="run only programs whose names contain one")
    parser.add_argument("--no-python", action="store_true")
    parser.add_argument("--installed", action="store_true", help="also run tests/installed")
    parser.add_argument("--skips", type=Path, help="fail on a skip that this file does not list")
    args = parser.parse_args()
    patterns = allowed_skips(args.skips.read_text()) if args.skips else ["*"]
    build = args.build.resolve()

    programs = gtest_programs(build) + ([] if args.no_python else python_programs(args.installed))
    programs = [each for each in programs if any(w in each.name for w in args.words or [""])]
    if not programs:
        parser.error("no test program has such a name")
    (build / "test-logs").mkdir(exist_ok=True)
    runner = Runner(build / "test-logs")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with concurrent.futures.ThreadPoolExecutor(max_workers=2) as pool:
        try:
            outcomes = list(pool.map(runner.run, programs))
        except KeyboardInterrupt:
            pool.shutdown(wait=False, cancel_futures=True)
            runner.interrupt()
            return 130

    names: dict[str, list[str]] = collections.defaultdict(list)
    for program, outcome in zip(programs, outcomes, strict=True):
        for verdict, cases in dataclasses.asdict(outcome).items():
            names[verdict] += [f"{program.name}: {case}" for case in cases]
    total = fail_unlisted_skips(Outcome(**names), patterns)
    for verdict, cases in ("SKIPPED", total.skipped), ("FAILED", total.failed):
        for name in cases:
            print(verdict, name)
    print(total)
    return 1 if total.failed else 0


if __name__ == "__main__":
    sys.exit(main())
