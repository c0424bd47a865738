"""Locks, elections and configuration, from threads and from asyncio."""

import asyncio
import gc
import queue
import unittest

import metastore
from metastore import Leadership, LockState, Role

from .support import PATIENCE, TwoClients, wait_until


class LocksTest(TwoClients):
    def test_a_mutex_excludes_guards_writes_and_hands_over(self):
        with self.store.mutex("/m").lock() as held:
            token, changes = held.valid_token(), held.on_change()
            self.assertEqual(changes.get(PATIENCE).token, token)
            self.assertRaises(metastore.LockBusyError, self.other.mutex("/m").lock, timeout=0.01)
            waiting = self.other.mutex("/m").lock_async()
            self.assertRaises(TimeoutError, waiting.result, timeout=0.01)
            self.wait_for_contenders(2)
            owners = [(each.owner, each.holds) for each in self.store.mutex("/m").contenders()]
            self.assertEqual(owners, [("store", True), ("other", False)])
            held.put("/a", b"1")
        self.assertEqual([event.state for event in changes], [LockState.RELEASED])
        self.assertEqual([event.state for event in held.on_change()], [LockState.RELEASED])
        self.assertIsNone(held.valid_token())
        with waiting.result() as heir:
            self.assertGreater(heir.valid_token(), token)
        for write in held.put, held.delete, held.delete_tree:
            self.assertRaises(metastore.FencedError, write, "/a")
        self.assertRaises(metastore.FencedError, held.transaction().put("/a").commit)
        self.assertEqual(self.store.get("/a").value, b"1")

    def test_readers_share_and_a_semaphore_counts(self):
        lock, semaphore = self.store.read_write_lock("/rw"), self.store.semaphore("/s", 2)
        with lock.lock_shared(), lock.lock_shared(timeout=0):
            self.assertRaises(metastore.LockBusyError, lock.lock, timeout=0)
        with semaphore.acquire(), semaphore.acquire(timeout=0):
            self.assertRaises(metastore.LockBusyError, semaphore.acquire, timeout=0)

    def test_a_resource_lock_that_is_taken_over_is_lost(self):
        with self.store.acquire("/r", b"a") as held:
            held.update_value(b"b")
            self.assertRaises(metastore.LockBusyError, self.other.acquire, "/r", b"b")
            with self.other.acquire("/r", b"b", takeover=True):
                self.assertEqual(list(held.on_change())[-1].state, LockState.LOST)
            self.assertRaises(metastore.LockLostError, held.update_value, b"c")

    def test_closing_the_store_tells_each_listener_that_it_holds_nothing(self):
        states, roles = queue.Queue(), queue.Queue()
        self.store.mutex("/m").lock().on_change(lambda event: states.put(event.state))
        self.store.election("/e").stand().on_change(lambda now: roles.put(now.role))
        self.assertEqual(states.get(timeout=PATIENCE), LockState.HELD)
        self.assertEqual(roles.get(timeout=PATIENCE), Role.LEADING)
        waiting = self.store.mutex("/m").lock_async()
        self.store.close()
        self.assertEqual(states.get(timeout=PATIENCE), LockState.RELEASED)
        self.assertEqual(roles.get(timeout=PATIENCE), Role.NO_LEADER)
        self.assertIsInstance(waiting.exception(PATIENCE), metastore.ClosedError)

    def test_a_dropped_lock_or_candidate_lets_go_and_warns(self):
        with self.assertWarnsRegex(RuntimeWarning, "'/m' was dropped"):
            self.store.mutex("/m").lock()
            self.wait_for_contenders(0)
        with self.assertWarnsRegex(RuntimeWarning, "'/e' was dropped"):
            self.store.election("/e").stand()
            wait_until(lambda: self.store.election("/e").leader() is None)

    def test_a_cancel_that_races_the_grant_never_leaks_the_lock(self):
        for turns in range(200):
            future = self.store.mutex("/m").lock_async()
            for _ in range(turns % 8):
                self.store.exists("/")
            if future.cancel():
                self.assertIsInstance(future.exception(), metastore.CancelledError)
            else:
                future.result().release()
            self.other.mutex("/m").lock(timeout=PATIENCE).release()

    def test_a_follower_leads_when_the_leader_resigns(self):
        election = self.store.election("/e")
        self.assertIsNone(election.leader())
        with election.stand(b"a") as first, self.other.election("/e").stand(b"b") as second:
            token = first.elected()
            self.assertEqual(first.leadership(), Leadership(Role.LEADING, b"a", token))
            self.assertEqual(second.leadership(), Leadership(Role.FOLLOWING, b"a", None))
            self.assertRaises(metastore.LockBusyError, second.elected, timeout=0.01)
            self.assertRaises(metastore.FencedError, second.put, "/a")
            observed, own = election.observe(), first.on_change()
            first.resign()
            self.assertEqual(list(own)[-1].role, Role.NO_LEADER)
            self.assertGreater(second.elected(), token)
            second.put("/a")
            wait_until(lambda: observed.get(PATIENCE).leader == b"b")

    def test_configuration(self):
        with self.store.config("/c", {"a": "1"}) as config, self.other.config("/c") as remote:
            changes = config.on_change()
            self.assertEqual(changes.get(PATIENCE).values, {"a": "1"})
            remote.set("b", "é")
            now = changes.get(PATIENCE)
            self.assertEqual(now, ({"a": "1", "b": "é"}, {"b": "é"}, 1, None, {"b"}))
            config.refresh()
            self.assertEqual((config["b"], config.get("c", "-"), "a" in config), ("é", "-", True))
            config.unset("b")
            self.assertEqual(changes.get(PATIENCE).changed, {"b"})
            self.assertRaises(KeyError, lambda: config["b"])
            self.other.put("/c", b"not JSON")
            self.assertIsNotNone(changes.get(PATIENCE).problem)
        self.assertEqual(list(changes), [])
        self.assertRaises(metastore.ClosedError, config.snapshot)


class AsyncioTest(TwoClients, unittest.IsolatedAsyncioTestCase):
    async def test_calls_transactions_and_watches(self):
        async with metastore.connect_async(self.url) as store, store.watch_async("/w") as watch:
            await asyncio.gather(*(store.put_async(f"/a/{n}", b"%d" % n) for n in range(300)))
            self.assertEqual((await store.get_async("/a/299")).value, b"299")
            with self.assertRaises(metastore.NotFoundError):
                await store.get_async("/none")
            with self.assertRaises(TimeoutError):
                await asyncio.wait_for(watch.get_async(), 0.01)
            async with store.transaction() as transaction:
                transaction.put("/w")
            async for event in watch:
                self.assertEqual(event, (metastore.EventType.CREATED, "/w"))
                await store.close_async()

    async def test_tasks_take_turns_at_a_mutex(self):
        async def count():
            async with self.store.mutex("/m").lock_async() as held:
                number = int((await self.store.get_async("/n")).value)
                await held.put_async("/n", b"%d" % (number + 1))

        self.store.put("/n", b"0")
        await asyncio.gather(*(count() for _ in range(20)))
        self.assertEqual(self.store.get("/n").value, b"20")

    async def test_cancelling_a_task_gives_up_its_wait(self):
        with self.other.mutex("/m").lock():
            with self.assertRaises(TimeoutError):
                await asyncio.wait_for(self.store.mutex("/m").lock_async(), 0.05)
            self.wait_for_contenders(1)

    async def test_a_request_whose_task_never_started_leaves_the_lock_to_others(self):
        with self.other.mutex("/m").lock():
            task = asyncio.ensure_future(self.store.mutex("/m").lock_async())
            self.wait_for_contenders(2)
            task.cancel()
            await asyncio.wait([task])
            del task
            gc.collect()
            self.wait_for_contenders(1)

    async def test_a_task_that_nothing_refers_to_still_gets_its_lock(self):
        async def take():
            async with self.store.mutex("/m").lock_async():
                taken.set()

        taken = asyncio.Event()
        with self.other.mutex("/m").lock():
            asyncio.ensure_future(take())
            await asyncio.sleep(0)
            gc.collect()
        await asyncio.wait_for(taken.wait(), PATIENCE)

    async def test_a_task_that_is_cancelled_between_the_grant_and_its_next_step_holds_nothing(self):
        async def take():
            async with request:
                self.fail("the task went on")

        with self.other.mutex("/m").lock():
            request = self.store.mutex("/m").lock_async()
            task = asyncio.create_task(take())
            await asyncio.sleep(0)
        # This blocks the loop, so the task cannot see the grant.
        granted = request.result(PATIENCE)
        task.cancel()
        with self.assertRaises(asyncio.CancelledError):
            await task
        self.assertEqual(granted.state, LockState.RELEASED)
        self.wait_for_contenders(0)

    async def test_a_task_that_is_cancelled_inside_its_block_releases(self):
        async def hold():
            async with self.store.mutex("/m").lock_async():
                entered.set()
                await asyncio.Event().wait()

        entered = asyncio.Event()
        task = asyncio.create_task(hold())
        await entered.wait()
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
        self.other.mutex("/m").lock(timeout=0).release()
