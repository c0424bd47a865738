"""Short rounds of `./dev chaos`, and histories that show that its checker can fail."""

import json
import tempfile
import time
import unittest
from pathlib import Path
from unittest import mock

from tests.chaos import rounds, workers


def call(id, kind, begin, end, outcome="ok", **more):
    return dict(id=id, kind=kind, key="/k", call=begin, outcome=outcome, **more) | {"return": end}


class ChaosTest(unittest.TestCase):
    def setUp(self):
        workers.require_checker()
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def verdict(self, *calls, diverged=None):
        (self.folder / "w.jsonl").write_text("".join(json.dumps(each) + "\n" for each in calls))
        return workers.check(self.folder, diverged)["violations"].get("/k")

    def legal(self, *calls):
        return not self.verdict(*calls)

    def test_a_read_must_see_a_completed_write(self):
        write = call("a", "write", 1, 4)
        self.assertTrue(self.legal(write, call("r", "read", 2, 3, value="")))
        self.assertFalse(self.legal(write, call("r", "read", 5, 6, value="")))

    def test_only_a_write_of_unknown_outcome_may_land_after_its_error(self):
        reads = call("r1", "read", 3, 4, value=""), call("r2", "read", 5, 6, value="a")
        self.assertTrue(self.legal(call("a", "write", 1, 2, "outcome_unknown"), *reads))
        self.assertFalse(self.legal(call("a", "write", 1, 2, "timeout"), *reads))

    def test_exactly_one_of_two_swaps_wins(self):
        for first, second, legal in [
            ("ok", "bad_version", True),
            ("ok", "ok", False),
            ("bad_version", "bad_version", False),
        ]:
            swaps = call("a", "swap", 1, 3, first), call("b", "swap", 2, 4, second)
            self.assertEqual(self.legal(*swaps), legal)

    def test_holders_may_not_overlap_or_share_a_token(self):
        first = call("1", "hold", 1, 2, holder="a", token=7)
        second = call("2", "hold", 3, 4, holder="b", token=8)
        self.assertTrue(self.legal(first, second))
        self.assertFalse(self.legal(first, second, call("3", "hold", 5, 6, holder="a", token=7)))
        self.assertFalse(self.legal(first, second | {"token": 7}))

    def test_a_guarded_write_may_not_apply_after_a_later_holders_grant_or_write(self):
        write = call("old", "guarded", 3, 4, holder="a", token=7)
        for later in "hold", "guarded":
            self.assertTrue(self.legal(write, call("new", later, 5, 6, holder="b", token=8)))
            first = call("new", later, 1, 2, holder="b", token=8)
            self.assertFalse(self.legal(first, write))
            self.assertFalse(self.legal(first, write | {"token": 8}))
            self.assertTrue(self.legal(first, write | {"outcome": "fenced"}))
            self.assertTrue(self.legal(first, write | {"healed": 9}))

    def test_a_read_exposes_a_deposed_holders_write_whatever_its_caller_was_told(self):
        grant = call("g", "hold", 3, 4, holder="b", token=8)
        before, after = call("r1", "read", 5, 6, value=""), call("r2", "read", 7, 8, value="old")
        for outcome in "ok", "outcome_unknown", "":
            write = call("old", "guarded", 1, 9, outcome, holder="a", token=7)
            self.assertTrue(self.legal(write, grant, after))
            self.assertFalse(self.legal(write, grant, before, after))
            self.assertEqual(self.legal(write, grant, before), outcome != "ok")
        self.assertFalse(self.legal(write | {"outcome": "fenced"}, grant, after))

    def test_a_round_fails_on_a_backend_where_no_guarded_write_succeeds(self):
        def progress(outcome, kind="oxia"):
            soon = time.monotonic_ns() + 10**12
            lines = [call("w", "write", soon, soon)]
            for key in rounds.LOCKS:
                lines.append(call(f"h{key}", "hold", soon, soon) | {"key": key})
                lines.append(call(f"before{key}", "guarded", 1, 2) | {"key": key})
                lines.append(call(f"g{key}", "guarded", soon, soon, outcome) | {"key": key})
            running = mock.Mock(running=[mock.Mock()], lines=lambda _: lines)
            rounds.await_progress(running, kind, 0)

        progress("ok")
        with self.assertRaisesRegex(RuntimeError, "guarded /locks/mutex.*guarded /locks/resource"):
            progress("unsupported")
        with self.assertRaisesRegex(RuntimeError, "transfer"):
            progress("ok", "etcd")

    def test_a_transfer_applies_as_its_caller_was_told_and_keeps_the_sum(self):
        after = call("r", "read", 3, 4, value="t")
        self.assertTrue(self.legal(call("t", "transfer", 1, 2), after))
        self.assertFalse(self.legal(call("t", "transfer", 1, 2), after | {"value": ""}))
        self.assertFalse(self.legal(call("t", "transfer", 1, 2, "cancelled"), after))
        self.assertTrue(self.legal(call("a", "audit", 1, 2, value="0")))
        self.assertFalse(self.legal(call("a", "audit", 1, 2, value="3")))

    def test_a_diverged_replica_explains_only_reads_of_older_values_in_its_time(self):
        writes = call("a", "write", 1, 2), call("b", "write", 3, 4), call("c", "write", 8, 9)
        old = call("r", "read", 5, 6, value="a")
        self.assertEqual(self.verdict(*writes, old, diverged=(0, 9)), "Stale")
        self.assertEqual(self.verdict(*writes, old, diverged=(7, 9)), "Illegal")
        self.assertEqual(self.verdict(*writes, old), "Illegal")
        for history in [
            [*writes, old | {"value": "c"}],
            [*writes, old | {"value": "never written"}],
            [*writes, call("s", "swap", 5, 6, expected="a")],
            [call("1", "hold", 1, 2, holder="a", token=7), call("2", "hold", 3, 4, token=7)],
        ]:
            self.assertEqual(self.verdict(*history, diverged=(0, 9)), "Illegal")

    def run_round(self, source, target):
        summary = rounds.run(source, target, seconds=30, seed=1, folder=self.folder)
        ours = {key: why for key, why in summary["violations"].items() if why != "Stale"}
        self.assertEqual(ours, {}, (self.folder / "faults.log").read_text())
        for kind in "read ok", "write ok", "swap ok", "hold ok", "guarded ok", "audit ok":
            self.assertGreater(summary["calls"][kind], 20)
        if summary["violations"]:
            self.skipTest("stale reads while ZooKeeper reports that its own replicas differ")

    def test_a_round_from_zookeeper_to_etcd(self):
        self.run_round("zookeeper", "etcd")

    def test_a_round_from_oxia_to_zookeeper(self):
        self.run_round("oxia", "zookeeper")
