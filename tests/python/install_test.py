"""The package installs, says what to do without its library, and does what its docs show."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

from tests import harness
from tests.harness.base import ROOT

from . import PACKAGE_FOLDER

SNIPPET = """
import metastore
with metastore.connect("memory:") as store, store.mutex("/m").lock() as held:
    store.put("/a", b"1")
    print(store.get("/a").value, held.valid_token())
"""


def run(*line, **environment):
    env = {**os.environ, **environment}
    return subprocess.run(line, env=env, capture_output=True, text=True, timeout=300)


class InstallTest(unittest.TestCase):
    def test_pip_installs_it_into_a_new_environment(self):
        folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        # A copy, since pip builds in the source's folder. With Debian's pip, setuptools and wheel,
        # it needs no network.
        source = shutil.copytree(PACKAGE_FOLDER, folder / "source")
        venv = ["/usr/bin/python3", "-m", "venv", "--system-site-packages", "--without-pip"]
        subprocess.run([*venv, folder / "venv"], check=True)
        python = [folder / "venv/bin/python", "-I"]
        pip = run(*python, "-m", "pip", "install", "--no-index", "--no-build-isolation", source)
        self.assertEqual(pip.returncode, 0, pip.stderr)
        self.assertEqual(len(list(folder.glob("venv/lib/*/site-packages/metastore/py.typed"))), 1)
        (release,) = re.findall(r"^  version: '(.*)'", (ROOT / "meson.build").read_text(), re.M)
        self.assertIn(f"metastore-{release}", pip.stdout)

        by_soname = {"METASTORE_LIBRARY": "", "LD_LIBRARY_PATH": str(harness.built(""))}
        done = run(*python, "-c", SNIPPET, **by_soname)
        self.assertRegex(done.stdout, r"^b'1' \d+\n$")
        self.assertEqual((done.stderr, done.returncode), ("", 0))

    def test_a_missing_or_old_library_gets_advice(self):
        for library, cause in ("/none/libmetastore.so.1", "cannot load"), ("libm.so.6", "too old"):
            failed = run(sys.executable, "-c", "import metastore", METASTORE_LIBRARY=library)
            advice = rf"^ImportError: .*{cause}.*libmetastore1.*METASTORE_LIBRARY"
            self.assertRegex(failed.stderr.splitlines()[-1], advice)


class DocsTest(unittest.TestCase):
    def test_the_python_examples_run_and_print_what_their_comments_say(self):
        page = (ROOT / "docs/python.md").read_text()
        script = "".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
        done = run(sys.executable, "-X", "dev", "-c", script)
        self.assertEqual((done.stderr, done.returncode), ("", 0))
        shown = re.findall(r"print\(.*\)  # (.*)", script)
        self.assertGreater(len(shown), 5)
        patterns = [re.escape(line).replace("TOKEN", r"\d+") for line in shown]
        self.assertRegex(done.stdout, "^" + "\n".join(patterns) + "\n$")

    def test_the_c_examples_run(self):
        quickstart = run(harness.built("examples/c/quickstart"))
        self.assertRegex(quickstart.stdout, r"^hello\nlocked, fencing token \d+\nowner: node-1\n$")
        cxx17 = run(harness.built("examples/c/cxx17"))
        self.assertRegex(cxx17.stdout, r"^hello\nleading, fencing token \d+\n$")
        self.assertEqual((quickstart.returncode, cxx17.returncode), (0, 0))

    def test_the_c_pages_code_is_taken_from_the_quickstart(self):
        example = (ROOT / "examples/c/quickstart.c").read_text()
        blocks = re.findall(r"```c\n(.*?)```", (ROOT / "docs/c.md").read_text(), re.DOTALL)
        self.assertTrue(blocks)
        for block in blocks:
            self.assertIn(block, example)
