"""The list of skips that CI accepts."""

import unittest

from tools.run_tests import ROOT, Outcome, allowed_skips, fail_unlisted_skips


class SkipsTest(unittest.TestCase):
    def test_a_skip_that_is_not_listed_fails(self):
        patterns = allowed_skips("# A comment.\n\nmemory: *.Freezes/*  # it has no server\n")
        skipped = ["memory: A.Freezes/Memory", "etcd: A.Freezes/Etcd"]
        total = fail_unlisted_skips(Outcome(skipped=skipped), patterns)
        self.assertEqual(total.skipped, skipped[:1])
        self.assertEqual([name.split(":")[0] for name in total.failed], ["etcd"])

    def test_every_entry_needs_a_reason(self):
        self.assertRaises(ValueError, allowed_skips, "memory: *\n")
        self.assertTrue(allowed_skips((ROOT / ".ci/skips").read_text()))
