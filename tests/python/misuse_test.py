"""What a program may do by habit, or by accident, never runs unlocked, hangs or crashes."""

import asyncio
import contextlib
import gc
import itertools
import logging
import pickle
import sys
import threading
import unittest
import warnings

import metastore
from metastore import _library, _runtime

from .support import PATIENCE, TwoClients, wait_until


def interrupted_at(step, call):
    """Raises KeyboardInterrupt at that step of the call, and gives it, or None if it came late."""
    steps = itertools.count()

    def trace(frame, event, _):
        finalizer = frame.f_code.co_name in ("__del__", "<lambda>")
        if event != "return" and not finalizer and next(steps) == step:
            raise KeyboardInterrupt
        return trace

    try:
        sys.settrace(trace)
        made = call()
    except KeyboardInterrupt as interrupt:
        return interrupt
    finally:
        sys.settrace(None)
    with made:
        return None


class HabitsTest(TwoClients, unittest.IsolatedAsyncioTestCase):
    def test_a_lock_serves_one_block_and_only_while_it_is_held(self):
        lock = self.store.mutex("/m").lock()
        with lock:
            with self.assertRaisesRegex(RuntimeError, "another block"), lock:
                self.fail("two blocks share the lock")
            self.assertTrue(lock.valid_token())
        with self.assertRaisesRegex(metastore.LockLostError, "'/m' is released"), lock:
            self.fail("the block runs without the lock")

    async def test_a_request_serves_one_block_too(self):
        request = self.store.mutex("/m").lock_async()
        async with request as held:
            with self.assertRaisesRegex(RuntimeError, "another block"):
                async with request:
                    self.fail("two blocks share the lock")
            self.assertTrue(held.valid_token())
        with self.assertRaises(metastore.LockLostError):
            async with request:
                self.fail("the block runs without the lock")

    async def test_async_with_refuses_a_lock_whose_wait_blocked_the_loop(self):
        mutex = self.store.mutex("/m")
        with self.assertRaisesRegex(TypeError, "_async"):
            async with mutex.lock():
                self.fail("a second task would now hang the loop")
        async with await asyncio.to_thread(mutex.lock, timeout=PATIENCE) as held:
            self.assertTrue(held.valid_token())

    async def test_asyncio_wait_takes_futures(self):
        with self.other.mutex("/m").lock():
            busy, waiting = (self.store.mutex("/m").lock_async(timeout=t) for t in (0.05, None))
            self.assertTrue(hasattr(busy, "remove_done_callback"))
            outcome = await asyncio.wait([busy, waiting], return_when=asyncio.FIRST_EXCEPTION)
            self.assertEqual(outcome, ({busy}, {waiting}))
            self.assertFalse(busy.cancelled())
            del outcome, waiting
            gc.collect()
            self.wait_for_contenders(1)

    def test_a_request_that_is_dropped_after_its_result_timed_out_is_withdrawn(self):
        with self.other.mutex("/m").lock():
            request = self.store.mutex("/m").lock_async()
            self.wait_for_contenders(2)
            with contextlib.suppress(TimeoutError):
                request.result(0.01)
            del request
            self.wait_for_contenders(1)

    def test_a_with_block_on_the_name_of_a_lock_says_how_to_take_it(self):
        for name, call in (self.store.mutex("/m"), "lock"), (self.store.semaphore("/m", 1), "acq"):
            with self.assertRaisesRegex(TypeError, rf"\.{call}\w*\(\)"), name:
                self.fail("the block runs without the lock")

    def test_objects_show_what_they_are(self):
        with self.store.election("/e").stand() as candidate, self.store.config("/c") as config:
            candidate.elected()
            shown = map(repr, (self.store, self.store.mutex("/m"), candidate, config))
            self.assertEqual(
                list(shown),
                [
                    f"<metastore.Store {self.url!r}>",
                    "<metastore.Mutex '/m'>",
                    "<metastore.Candidate '/e', leading>",
                    "<metastore.Config '/c'>",
                ],
            )
        self.assertEqual(repr(metastore.FencedError), "<class 'metastore.FencedError'>")
        error = self.store.transaction().delete("/none").commit_async().exception()
        self.assertEqual(pickle.loads(pickle.dumps(error)).failed_operation, 0)
        self.assertRaisesRegex(TypeError, "each process", pickle.dumps, self.store.mutex("/m"))

    def test_a_configuration_can_be_listed(self):
        with self.store.config("/c", {"b": "2", "a": "1"}) as config:
            self.assertEqual(list(config), ["a", "b"])
            self.assertEqual([dict(config), dict(config.items())], [{"a": "1", "b": "2"}] * 2)

    def test_none_stands_for_an_unset_name_or_file(self):
        with metastore.connect(self.url, name=None, credentials_file=None) as store:
            self.assertEqual(store.children("/"), [])


class AccidentsTest(TwoClients):
    def setUp(self):
        super().setUp()
        self.enterContext(warnings.catch_warnings(action="ignore", category=RuntimeWarning))

    def test_a_finalizer_in_a_cycle_finds_its_handles_closed_and_not_freed(self):
        class Owner:
            def __del__(owner):
                survivors.append(owner)

        survivors, store, owner = [], metastore.connect(self.url), Owner()
        owner.parts = owner, store, self.store.acquire("/r"), self.store.election("/e").stand()
        del store, owner
        gc.collect()
        _, store, *guards = survivors.pop().parts
        for handle in store._connection.handle, *(each._handle for each in guards):
            self.assertIsNone(handle.value)
        self.assertRaises(metastore.ClosedError, store.get, "/a")
        for guard in guards:
            self.assertIsNone(guard.valid_token())
            self.assertRaises(metastore.FencedError, guard.put, "/a")
        self.assertIsNone(self.other.exists("/a"))

    def test_an_interrupt_at_any_step_of_standing_leaves_the_seat_to_others(self):
        for step in itertools.count():
            # The exception keeps its frames, as it does in a handler or at the prompt.
            kept = interrupted_at(step, self.store.election("/e").stand)
            if not kept:
                break
            self.store.put("/after")
            self.other.acquire("/e", timeout=PATIENCE).release()
        self.assertGreater(step, 30)

    def test_an_interrupt_at_any_step_of_subscribing_leaves_no_listener(self):
        before = set(_runtime.subscriptions)
        election = self.store.election("/e")
        for call in lambda: self.store.watch("/w", id), lambda: election.observe(id):
            for step in itertools.count():
                if not interrupted_at(step, call):
                    break
                wait_until(lambda: set(_runtime.subscriptions) <= before)
            self.assertGreater(step, 30)

    def test_a_signal_handler_may_wait_for_the_store_at_any_step_of_any_call(self):
        def handler(*_):
            # The other subscriptions get their events first.
            self.store.put_async("/w").result(PATIENCE)
            witness.get(PATIENCE)
            return handler

        def subscribe_and_close():
            with self.store.election("/e").stand() as candidate, candidate.on_change(id):
                candidate.resign()

        done = self.store.put_async("/w")
        done.result()
        self.store.watch("/w", id)
        closed = self.store.watch("/w")
        witness = self.store.watch("/w")
        for call in lambda: done.add_done_callback(id), closed.close, subscribe_and_close:
            sys.settrace(handler)
            try:
                call()
            finally:
                sys.settrace(None)

    def test_a_log_handler_that_is_stuck_misses_lines_and_does_not_hoard_them(self):
        stuck, lines = threading.Event(), []
        handler = logging.Handler()
        handler.emit = lambda record: lines.append(stuck.wait())
        _runtime.library_log.addHandler(handler)
        self.addCleanup(_runtime.library_log.removeHandler, handler)
        line = _library.Result(context=_runtime.LOG_TAG, state=1, message=b"a warning")
        for _ in range(12_000):
            _runtime.runtime._deliver_other(line)
        stuck.set()
        drained = threading.Event()
        _runtime.runtime.log_worker.post(drained.set)
        self.assertTrue(drained.wait(PATIENCE))
        self.assertIn(len(lines), (10_000, 10_001))
