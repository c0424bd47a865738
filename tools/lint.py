"""Checks the given files, or all of them: python tools/lint.py BUILD_FOLDER [FILE_OR_FOLDER...]

clang-tidy is slow, so it takes each target's sources as one unit, as our builds do. A user's build
may take them one by one, so each source outside the tests must also compile alone. A clean result
is remembered outside the checkout, under a hash of the sources, the project's headers that they
include, their flags and the checks.
"""

import concurrent.futures
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "metastore/tidy"
TIDY = "clang-tidy-19"
PACKAGE = "bindings/python/metastore"
SCRIPTS = ("dev", ".ci/run")


def output_of(*command: str, folder: Path = ROOT) -> str:
    return subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout


def check(command: list[str], files: list[str]) -> bool:
    return not files or subprocess.run(command + files, cwd=ROOT).returncode == 0


def check_go(files: list[str]) -> bool:
    """Each folder of Go files is a module."""
    unformatted = output_of("gofmt", "-d", *files) if files else ""
    print(unformatted, end="")
    clean = not unformatted
    for module in sorted({(ROOT / file).parent for file in files}):
        needed = minor_version((module / "go.mod").read_text())
        if needed > minor_version(output_of("go", "version", folder=module)):
            print(f"lint: {module.relative_to(ROOT)} needs Go 1.{needed}, so it is not vetted")
        elif subprocess.run(["go", "vet", "."], cwd=module).returncode != 0:
            clean = False
    return clean


def minor_version(text: str) -> int:
    return int(re.findall(r"\bgo ?1\.(\d+)", text)[0])


def flags_of(command: str) -> list[str]:
    """What a compiler's command line says about the meaning of the source."""
    flags = []
    words = iter(shlex.split(command))
    for word in words:
        if word in ("-isystem", "-include"):
            flags += [word, next(words)]
        elif word.startswith(("-I", "-D", "-U", "-std=", "-isystem")):
            flags.append(word)
    return flags


def compiles_alone(build: Path, entry: dict[str, str]) -> bool:
    if (build / entry["file"]).resolve().is_relative_to(ROOT / "tests"):
        return True
    command = ["g++", "-fsyntax-only", *flags_of(entry["command"]), entry["file"]]
    return subprocess.run(command, cwd=build).returncode == 0


def tidy(build: Path, entries: list[dict[str, str]], settings: str) -> bool:
    *others, source = (entry["file"] for entry in entries)
    flags = flags_of(entries[0]["command"])
    flags += [word for other in others for word in ("-include", other)]
    try:
        rule = output_of("g++", "-MM", *flags, source, folder=build)
    except subprocess.CalledProcessError:
        return False
    digest = hashlib.sha256(" ".join([settings, *flags]).replace(str(ROOT), "").encode())
    for file in rule.replace("\\\n", " ").split()[1:]:
        digest.update((build / file).read_bytes())
    stamp = CACHE / digest.hexdigest()
    if stamp.exists():
        return True
    result = subprocess.run(
        [TIDY, "--quiet", source, "--", *flags], cwd=build, capture_output=True, text=True
    )
    if result.returncode != 0:
        print(result.stdout or result.stderr, flush=True)
        return False
    if others and not all([compiles_alone(build, entry) for entry in entries]):
        return False
    stamp.touch()
    return True


def tidy_all(build: Path, files: list[str]) -> bool:
    wanted = {ROOT / f for f in files if f.endswith(".cc")}
    if not wanted:
        return True
    output_of("ninja", "build.ninja", folder=build)
    targets = output_of("ninja", "-t", "targets", "all", folder=build).splitlines()
    if headers := [line.split(":")[0] for line in targets if ".h: CUSTOM_COMMAND" in line]:
        output_of("ninja", *headers, folder=build)

    units: dict[Path, list[dict[str, str]]] = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        if (source := (build / entry["file"]).resolve()) in wanted:
            wanted.remove(source)
            units.setdefault(Path(entry["output"]).parent, []).append(entry)
    for file in sorted(wanted):
        print(f"lint: {file.relative_to(ROOT)} is not part of this build, so it is not tidied")
    CACHE.mkdir(parents=True, exist_ok=True)
    version = output_of(TIDY, "--version").splitlines()[0]
    settings = version + (ROOT / ".clang-tidy").read_text()
    with concurrent.futures.ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return all(list(pool.map(lambda unit: tidy(build, unit, settings), units.values())))


def main(build: str, *paths: str) -> int:
    listed = output_of("git", "ls-files", "--cached", "--others", "--exclude-standard", *paths)
    files = [file for file in listed.splitlines() if (ROOT / file).is_file()]
    if not files:
        print(f"lint: no such files in the project: {' '.join(paths)}")
        return 2
    cpp = [file for file in files if file.endswith((".cc", ".h"))]
    python = [file for file in files if file.endswith(".py")]
    c = [file for file in files if file.endswith(".c")]
    package = [PACKAGE] if any(file.startswith(PACKAGE) for file in python) else []
    shell = [file for file in files if file.endswith(".sh") or file in SCRIPTS]
    module = [sys.executable, "-m"]
    results = {
        "clang-format": check(["clang-format-19", "--dry-run", "--Werror"], cpp + c),
        "ruff check": check([*module, "ruff", "check", "--quiet"], python),
        "ruff format": check([*module, "ruff", "format", "--quiet", "--diff"], python),
        "mypy": check([*module, "mypy", "--no-error-summary"], python),
        "mypy --strict": check([*module, "mypy", "--no-error-summary", "--strict"], package),
        "go vet": check_go([file for file in files if file.endswith(".go")]),
        "shellcheck": check(["shellcheck", "--external-sources"], shell),
        "clang-tidy": tidy_all(ROOT / build, cpp),
    }
    failed = [name for name, passed in results.items() if not passed]
    print(f"lint: {', '.join(failed)} found problems" if failed else "lint: clean")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
