"""The tutorial's code is the example's, and its commands print what it shows."""

import contextlib
import os
import re
import signal
import subprocess
import tempfile
import unittest
from pathlib import Path

from tests import harness
from tests.harness.base import ROOT

PAGE = (ROOT / "docs/tutorial.md").read_text()
END_OF_BLOCK = "--- end of block ---"


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page, re.DOTALL | re.MULTILINE)


def steps(page):
    """Each block of commands, with the output that the page shows after it."""
    found = []
    for language, text in blocks(page):
        if language == "sh":
            found.append((text, ""))
        elif language == "text":
            found[-1] = (found[-1][0], text)
    return found


def pattern(shown):
    """In the output that the page shows, "..." stands for part of one line."""
    return r"\A" + ".+".join(map(re.escape, shown.strip().split("..."))) + r"\Z"


class TutorialTest(unittest.TestCase):
    def test_its_code_is_the_whole_example(self):
        shown = "\n".join(text for language, text in blocks(PAGE) if language == "cpp")
        self.assertEqual(shown, (ROOT / "examples/tutorial/greeter.cc").read_text())

    def test_its_commands_print_what_it_shows(self):
        # The first block installs and builds, as ./dev test has done. The rest use that build.
        (build, _), *_ = steps(PAGE)
        (target,) = re.findall(r"^ninja -C build/release (\S+)$", build, re.MULTILINE)
        self.assertTrue(harness.built(target).is_file())
        page = PAGE.replace("$PWD/build/release", str(harness.built(".")))
        for usual in ["2181", "6648"]:
            port = self.enterContext(harness.reserve_port()).getsockname()[1]
            page = re.sub(rf"(?<=[:=]){usual}\b", str(port), page)
        commands, shown = zip(*steps(page)[1:], strict=True)

        code, output, errors = self.run_in_one_shell(commands)
        printed = output.split(END_OF_BLOCK)[:-1]
        for command, expected, actual in zip(commands, shown, printed, strict=False):
            self.assertRegex(actual.strip(), pattern(expected), f"\n{command}\n{errors}")
        self.assertEqual((code, len(printed)), (0, len(commands)), output + errors)

    def run_in_one_shell(self, commands):
        folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        script = "".join(f"{command}echo '{END_OF_BLOCK}'\n" for command in commands)
        # Files rather than pipes, which the servers in the background would keep open.
        with (folder / "out").open("w") as out, (folder / "err").open("w") as err:
            shell = subprocess.Popen(
                ["bash", "-e", "-c", script],
                cwd=folder,
                env={**os.environ, "TMPDIR": str(folder)},
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                process_group=0,
            )
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                shell.wait(timeout=300)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
        return shell.wait(), (folder / "out").read_text(), (folder / "err").read_text()
