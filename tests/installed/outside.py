"""What the checks share: a folder outside the checkout, in which they act as a user would."""

import os
import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path

from tests.harness.base import ROOT

GREETING = r"^hello\n(locked|leading), fencing token \d+\n"


class OutsideTest(unittest.TestCase):
    def setUp(self) -> None:
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        hidden = ("LD_LIBRARY_PATH", "METASTORE_LIBRARY", "PKG_CONFIG_PATH", "PYTHONPATH")
        self.env = {name: value for name, value in os.environ.items() if name not in hidden}
        # So that the next run, in another folder, finds the objects of this one.
        self.env["CCACHE_BASEDIR"] = str(self.folder)

    def copy(self, *patterns: str) -> None:
        for pattern in patterns:
            for file in ROOT.glob(pattern):
                shutil.copy(file, self.folder)

    def write(self, name: str, text: str) -> None:
        (self.folder / name).parent.mkdir(exist_ok=True)
        (self.folder / name).write_text(text)

    def sh(self, line: str) -> str:
        """Runs a line of shell, which must succeed, and gives its output."""
        result = subprocess.run(
            ["bash", "-ec", line], cwd=self.folder, env=self.env, capture_output=True, text=True
        )
        self.assertEqual(result.returncode, 0, f"{line}\n{result.stdout}{result.stderr}")
        return result.stdout
