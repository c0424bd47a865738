import subprocess
import sys
import unittest

from tests.harness.base import ROOT


class DemoTest(unittest.TestCase):
    def test_the_demo_loses_nothing(self):
        line = [sys.executable, "-m", "examples.demo"]
        result = subprocess.run(line, cwd=ROOT, capture_output=True, text=True, timeout=300)
        self.assertEqual(result.returncode, 0, result.stdout + result.stderr)
        self.assertRegex(result.stdout, r"[1-9]\d+ writes acknowledged, 0 lost")
        self.assertIn("3 of 3 locks kept their holder", result.stdout)
