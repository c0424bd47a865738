"""Records, futures, watches, transactions and bad input, through the Python package."""

import ctypes
import gc
import pickle
import queue
import re
import subprocess
import tempfile
import threading

import metastore
from metastore import Event, EventType, _errors, _library

from tests.harness.base import ROOT

from .support import PATIENCE, TwoClients, wait_until


class RecordsTest(TwoClients):
    def test_a_value_of_any_bytes_comes_back_with_its_stat(self):
        written = self.store.put("/a/é", b"\0\xff")
        value, stat = self.other.get("/a/é", fresh=True)
        self.assertEqual((written.path, value, stat), ("/a/é", b"\0\xff", written.stat))
        self.assertEqual(self.store.exists("/a/é"), stat)
        self.assertEqual((stat.ephemeral, stat.session), (False, None))
        self.assertEqual(self.store.children("/a"), ["é"])
        self.assertEqual(self.store.children("/none"), [])
        self.assertIsNone(self.store.exists("/none"))
        self.assertRaisesRegex(metastore.NotFoundError, "/none", self.store.get, "/none")
        for value in b"", bytearray(b"ab"), memoryview(b"abcd")[::2], b"x" * 1_000_000:
            self.store.put("/b", value)
            self.assertEqual(self.store.get("/b").value, bytes(value))

    def test_conditions(self):
        first = self.store.put("/a", if_absent=True).stat.version
        self.assertRaises(metastore.BadVersionError, self.store.put, "/a", if_absent=True)
        self.store.put("/a", b"2", if_version=metastore.Version.parse(str(first)))
        self.assertRaises(metastore.BadVersionError, self.store.put, "/a", if_version=first)
        self.assertRaises(metastore.BadVersionError, self.store.delete, "/a", if_version=first)
        self.store.put("/a/b")
        self.assertRaises(metastore.NotEmptyError, self.store.delete, "/a")
        self.store.delete_tree("/a")
        self.assertRaises(metastore.NotFoundError, self.store.delete, "/a")

    def test_an_ephemeral_record_ends_with_its_store_even_if_that_is_only_dropped(self):
        store = metastore.connect(self.url)
        path, stat = store.put("/q/n-", ephemeral=True, sequential=True)
        self.assertRegex(path, r"^/q/n-\d{10}$")
        self.assertTrue(stat.ephemeral and stat.in_this_session and stat.session)
        del store
        wait_until(lambda: not self.other.exists(path))

    def test_a_closed_store_refuses_calls_and_frees_its_folder(self):
        url = "rocksdb:" + self.enterContext(tempfile.TemporaryDirectory())
        with metastore.connect(url) as store:
            store.put("/a", b"kept")
        store.close()
        self.assertRaises(metastore.ClosedError, store.get, "/a")
        self.assertRaises(metastore.ClosedError, store.on_session_event, print)
        with metastore.connect(url, read_only=True) as again:
            self.assertEqual(again.get("/a").value, b"kept")
            self.assertRaises(metastore.ReadOnlyError, again.put, "/a")

    def test_many_threads_with_many_calls_in_flight_each_get_their_own_results(self):
        def work(name):
            paths = [f"/{name}/{n}" for n in range(1500)]
            puts = [self.store.put_async(path, path.encode()) for path in paths]
            written = [each.result().path for each in puts]
            gets = [self.store.get_async(path) for path in paths]
            agreed.append(written == paths == [each.result().value.decode() for each in gets])

        agreed = []
        threads = [threading.Thread(target=work, args=(name,)) for name in "abc"]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        self.assertEqual(agreed, [True] * 3)

    def test_a_done_callback_may_block_on_the_store(self):
        seen = queue.Queue()
        future = self.store.put_async("/a", b"1")
        for _ in range(2):
            future.add_done_callback(lambda done: seen.put(self.store.get(done.result().path)))
            self.assertEqual(seen.get(timeout=PATIENCE).value, b"1")
        self.assertFalse(future.cancel())

    def test_a_finalizer_on_the_delivering_thread_cannot_hang_it(self):
        class Owner:
            def __del__(owner):
                try:
                    self.other.close()
                    self.store.mutex("/m").lock()
                except RuntimeError as error:
                    refusals.append(error)

        refusals, owner = [], Owner()
        with self.store.mutex("/m").lock():
            # The thread that delivers the result drops the last reference.
            self.store.mutex("/m").lock_async(timeout=0.2)._when_done(lambda owner=owner: None)
            del owner
            wait_until(lambda: refusals)
        self.assertIn("_async", str(refusals[0]))
        self.wait_for_contenders(0)

    def test_a_transaction_applies_whole_or_not_at_all(self):
        version = self.store.put("/from").stat.version
        with self.store.transaction() as move:
            move.check("/stop", if_absent=True).delete("/from", if_version=version).put("/to", b"x")
        self.assertEqual(move.results, [None, None, ("/to", self.store.get("/to").stat)])
        self.assertRaises(metastore.InvalidArgumentError, move.commit)
        with self.assertRaises(metastore.NotFoundError) as caught:
            self.store.transaction().put("/new").delete("/from").commit()
        self.assertEqual(caught.exception.failed_operation, 1)
        with self.assertRaises(KeyError), self.store.transaction() as abandoned:
            abandoned.put("/new")
            raise KeyError
        self.assertIsNone(self.store.exists("/new"))


class WatchTest(TwoClients):
    def setUp(self):
        super().setUp()
        self.store.put("/w")

    def test_iteration_gives_events_and_ends_with_the_store(self):
        watch = self.store.watch("/w")
        self.assertRaises(TimeoutError, watch.get, timeout=0)
        self.other.put("/w")
        self.assertEqual(next(watch), Event(EventType.MODIFIED, "/w"))
        threading.Thread(target=self.store.close).start()
        self.assertEqual(list(watch), [])

    def test_a_listener_that_nobody_keeps_may_block_and_raise(self):
        def listener(event):
            seen.put(self.store.get(event.path).value)
            raise SystemExit

        seen = queue.Queue()
        self.store.watch("/w", listener)
        gc.collect()
        with self.assertLogs("metastore", "ERROR") as logged:
            for value in b"1", b"2":
                self.other.put("/w", value)
                self.assertEqual(seen.get(timeout=PATIENCE), value)
            wait_until(lambda: len(logged.records) == 2)

    def test_close_waits_for_a_running_listener_which_may_close_too(self):
        def listener(_):
            steps.append("entered")
            wait_until(lambda: watch._ended)
            watch.close()
            steps.append("left")

        steps = []
        watch = self.store.watch("/w", listener)
        self.other.put("/w")
        wait_until(lambda: steps)
        self.other.put("/w")
        watch.close()
        self.assertEqual(steps, ["entered", "left"])

    def test_a_reader_that_falls_behind_gets_a_resync(self):
        with metastore.connect(self.url, max_pending_events=20) as slow:
            unread, witness = slow.watch("/w"), slow.watch("/w")
            for _ in range(30):
                self.other.put("/w")
                witness.get(PATIENCE)
        events = list(unread)
        self.assertEqual(events[0], Event(EventType.RESYNC, "/w"))
        self.assertLessEqual(len(events), 20)


class InputTest(TwoClients):
    def test_bad_input_is_named_and_changes_nothing(self):
        async def coroutine(_):
            pass

        store, invalid = self.store, metastore.InvalidArgumentError
        for error, cause, call in [
            (TypeError, r"\.encode\(\)", lambda: store.put("/a", "text")),
            (TypeError, "must be bytes", lambda: store.put("/a", 3)),
            (TypeError, "path must be a str", lambda: store.put(b"/a")),
            (invalid, "NUL", lambda: store.put("/a\0b")),
            (invalid, "surrogate", lambda: store.put("/\ud800")),
            (invalid, "bad path", lambda: store.put("a")),
            (invalid, "limit", lambda: store.put("/a", bytes(1_000_001))),
            (TypeError, "version", lambda: store.put("/a", if_version=0)),
            (invalid, "range", lambda: metastore.Version(2**64)),
            (invalid, "bad version", lambda: metastore.Version.parse("1:x")),
            (TypeError, "seconds", lambda: store.put("/a", timeout="1")),
            (invalid, "permits", lambda: store.semaphore("/a", 2**32 + 1)),
            (TypeError, "callable", lambda: store.watch("/a", 1)),
            (TypeError, "async for", lambda: store.watch("/a", coroutine)),
            (TypeError, "must be a str", lambda: store.config("/a", {"n": 1})),
            (TypeError, "no option 'hosts'", lambda: metastore.connect("memory:", hosts="h")),
            (TypeError, "Credentials", lambda: metastore.connect("memory:", credentials="u:p")),
            (invalid, "nonsense", lambda: metastore.connect("nonsense://x")),
            (TypeError, "each process", lambda: pickle.dumps(store)),
        ]:
            with self.subTest(cause):
                self.assertRaisesRegex(error, cause, call)
        for timeout in -1, 1e18, 10**400, float("inf"), float("nan"):
            self.assertRaisesRegex(invalid, "from 0", store.put, "/a", timeout=timeout)
            self.assertRaisesRegex(invalid, "from 0", store.mutex("/a").lock, timeout=timeout)
        self.assertEqual(store.children("/"), [])

    def test_secrets_are_not_shown(self):
        self.assertNotIn(
            "hunter2", repr(metastore.Credentials(password="hunter2", token="hunter2"))
        )

    def test_the_declarations_agree_with_the_header(self):
        structs = {
            "result": _library.Result,
            "item": _library.Item,
            "stat": _library.CStat,
            "options": _library.Options,
            "call_options": _library.CallOptions,
        }
        facts = [f"METASTORE_{e.kind.upper()} == {n}" for n, e in _errors.BY_NUMBER.items()]
        for name, struct in structs.items():
            facts.append(f"sizeof(metastore_{name}_t) == {ctypes.sizeof(struct)}")
            for field, _ in struct._fields_:
                member = re.sub("^log_(?!level)", "log.", field)
                facts.append(
                    f"offsetof(metastore_{name}_t, {member}) == {getattr(struct, field).offset}"
                )
        source = "#include <metastore/c.h>\n"
        source += "".join(f'_Static_assert({fact}, "{fact}");\n' for fact in facts)
        line = ["gcc", "-fsyntax-only", "-I", ROOT / "include", "-xc", "-"]
        subprocess.run(line, input=source, text=True, check=True)
        self.assertEqual(_library.RESULT_HEAD.size, ctypes.sizeof(_library.Result))
