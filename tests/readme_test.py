"""The README's code is the example's, its commands run, and the docs' links lead somewhere."""

import re
import shlex
import subprocess
import tempfile
import unittest

from tests import servers
from tests.harness.base import ROOT


def block(language):
    (text,) = re.findall(rf"```{language}\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    return text.splitlines()


class ReadmeTest(unittest.TestCase):
    def test_its_code_is_taken_from_the_quickstart_which_runs(self):
        example = iter((ROOT / "examples/quickstart.cc").read_text().splitlines())
        for line in block("cpp"):
            self.assertIn(line, example)
        output = subprocess.check_output([servers.built("examples/quickstart")], timeout=60)
        self.assertRegex(output, rb"^hello\nlocked, fencing token \d+\n$")

    def test_its_commands_print_what_it_shows(self):
        folder = self.enterContext(tempfile.TemporaryDirectory())
        output = None
        for line in block("console"):
            if line.startswith("$ build/metastore "):
                words = [servers.command(), *shlex.split(line)[2:]]
                output = subprocess.check_output(words, cwd=folder, text=True, timeout=60)
            else:
                self.assertEqual(output, line)

    def test_links_lead_somewhere(self):
        for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]:
            prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
            for link in re.findall(r"\]\((?!https?:)([^)#]+)", prose):
                self.assertTrue((page.parent / link).exists(), f"{page.name} links to {link}")
