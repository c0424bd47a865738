"""The shared library exports what packaging/exports.txt lists, and nothing else."""

import re
import subprocess
import sys
import unittest

from tests import harness
from tests.harness.base import ROOT


def library():
    return harness.built("libmetastore.so.1")


def exports():
    line = [sys.executable, ROOT / "packaging/exports.py", "list", library()]
    return set(subprocess.check_output(line, text=True).splitlines())


class ExportsTest(unittest.TestCase):
    def test_the_exports_are_those_of_the_list(self):
        listed = set((ROOT / "packaging/exports.txt").read_text().splitlines())
        found = exports()
        self.assertEqual(listed - found, set(), "programs that use these would no longer start")
        self.assertEqual(found - listed, set(), "if these are meant to be public, ./dev exports")

    def test_it_has_its_soname_stays_loaded_and_needs_no_shared_zookeeper_client(self):
        dynamic = subprocess.check_output(["readelf", "--dynamic", library()], text=True)
        self.assertEqual(re.findall(r"\(SONAME\).*\[(.*)\]", dynamic), ["libmetastore.so.1"])
        self.assertIn("NODELETE", dynamic)
        self.assertNotIn("libzookeeper", dynamic)
