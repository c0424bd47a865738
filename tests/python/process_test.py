"""Ctrl-C, exits, forks and outages, with the Python package on a real ZooKeeper."""

import signal
import subprocess
import sys
import textwrap
import threading
import time
import unittest

import metastore
from metastore import LockState, SessionEventType

from tests import harness as servers

from .support import PATIENCE, wait_until

# No test waits this long, so a lock that comes free was released and did not time out.
PROLOGUE = """
import asyncio, atexit, os, sys, threading, time
import metastore
def connect(): return metastore.connect(sys.argv[1], session_timeout=500)
"""


class ZooKeeperCase(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.server = cls.enterClassContext(servers.start("zookeeper"))

    def setUp(self):
        self.url = self.server.new_url()
        self.store = self.enterContext(metastore.connect(self.url))


class ProcessTest(ZooKeeperCase):
    def start(self, script):
        # Python 3.12 warns of any fork in a process with threads.
        line = [sys.executable, "-X", "dev", "-W", "ignore:This process"]
        line += ["-c", PROLOGUE + textwrap.dedent(script), self.url]
        pipe = subprocess.PIPE
        child = subprocess.Popen(
            line,
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        self.enterContext(child)
        self.addCleanup(child.kill)
        return child

    def finish(self, child, output="", code=0):
        self.assertEqual(
            (*child.communicate(timeout=PATIENCE), child.returncode), (output, "", code)
        )

    def contenders(self, path="/m"):
        return len(self.store.mutex(path).contenders())

    def test_ctrl_c_ends_every_kind_of_wait_and_leaves_no_contender(self):
        waits = [
            "store.mutex('/m').lock()",
            "store.acquire('/e', timeout=None)",
            "follower.elected()",
            "store.watch('/w').get()",
            "asyncio.run(lock())",
        ]
        child = self.start(f"""
            async def lock(): await store.mutex('/m').lock_async()
            input()
            store = connect()
            follower = store.election('/e').stand()
            for wait in [{", ".join(f"lambda: {each}" for each in waits)}]:
                try:
                    print('waiting', flush=True)
                    wait()
                except KeyboardInterrupt:
                    print('interrupted', flush=True)
                input()
        """)
        with self.store.mutex("/m").lock(), self.store.election("/e").stand():
            print(file=child.stdin, flush=True)
            for wait in waits:
                self.assertEqual(child.stdout.readline(), "waiting\n")
                if "lock" in wait:
                    wait_until(lambda: self.contenders() == 2)
                child.send_signal(signal.SIGINT)
                self.assertEqual(child.stdout.readline(), "interrupted\n", wait)
                wait_until(lambda: self.contenders() == 1)
                print(file=child.stdin, flush=True)
            self.finish(child)

    def test_an_interrupt_at_any_line_of_a_lock_call_leaves_the_lock_to_others(self):
        child = self.start("""
            import itertools, warnings
            warnings.simplefilter('ignore', RuntimeWarning)
            store = connect()
            def interrupt(frame, event, _):
                if frame.f_code.co_name != '__del__' and next(lines) == target:
                    raise KeyboardInterrupt
                return interrupt
            for target in range(10_000):
                lines = itertools.count()
                try:
                    sys.settrace(interrupt)
                    held = store.mutex('/m').lock()
                    sys.settrace(None)
                    break
                except KeyboardInterrupt:
                    pass
                store.mutex('/m').lock(timeout=30).release()
            print(target > 50)
        """)
        self.finish(child, "True\n")

    def test_an_exit_with_everything_open_is_quiet_and_releases_at_once(self):
        script = """
            store = connect()
            held = store.mutex('/m').lock()
            candidate = store.election('/e').stand()
            config = store.config('/c')
            store.watch('/', lambda event: store.exists(event.path))
            held.on_change(lambda event: None)
            def write():
                for n in range(100_000): store.put('/n', b'%d' % n)
            async def lock(): await store.mutex('/m').lock_async()
            for work in write, store.mutex('/m').lock, lambda: list(store.watch('/w')), (
                    lambda: asyncio.run(lock())):
                threading.Thread(target=work, daemon=True).start()
            while len(store.mutex('/m').contenders()) < 3: time.sleep(0.01)
            calls = [store.put_async('/many/%d' % n) for n in range(300)]
            atexit.register(lambda: print(store.put('/last').path))
        """
        failing = "sys.excepthook = lambda *_: None; raise KeyError"
        for ending, code in ("", 0), ("sys.exit(3)", 3), (failing, 1):
            with self.subTest(ending):
                self.finish(self.start(textwrap.dedent(script) + ending), "/last\n", code)
                self.assertEqual(self.contenders(), 0)
                self.assertIsNone(self.store.election("/e").leader())

    def test_a_store_that_is_dropped_just_before_the_exit_still_ends_its_session(self):
        self.finish(self.start("connect().put('/e', ephemeral=True)"))
        self.assertIsNone(self.store.exists("/e"))

    def test_a_finalizer_after_the_stores_have_closed_gets_an_error_and_no_hang(self):
        child = self.start("""
            class Owner:
                def __init__(self):
                    self.store, self.error, self.write = connect(), metastore.ClosedError, os.write
                    self.held = self.store.mutex('/m').lock()
                def __del__(self):
                    try:
                        self.store.get('/a')
                    except self.error:
                        self.write(1, b'closed')
                    with self.store: self.held.__exit__()
            owner = Owner()
        """)
        self.finish(child, "closed")

    def test_a_child_of_fork_leaves_the_parent_its_locks_and_connects_by_itself(self):
        child = self.start("""
            store = connect()
            with store.mutex('/m').lock() as held:
                waiting, watch = store.mutex('/m').lock_async(), store.watch('/w')
                leader, follower = store.election('/e').stand(), store.election('/e').stand()
                if os.fork() == 0:
                    del leader, follower
                    assert held.valid_token() is None and list(watch) == []
                    for call in waiting, store.get_async('/a'), held.put_async('/a'):
                        assert 'fork' in str(call.exception())
                    own = connect().mutex('/own').lock()
                    own.put('/w', b'from the child')
                    sys.exit()
                assert os.wait()[1] == 0
                print(store.get(watch.get().path).value, len(store.mutex('/own').contenders()))
                print(bool(held.valid_token()), len(store.mutex('/m').contenders()))
            waiting.result().release()
        """)
        self.finish(child, "b'from the child' 0\nTrue 2\n")

    def test_a_child_of_multiprocessing_releases_its_locks_after_its_last_thread(self):
        child = self.start("""
            import multiprocessing
            def late():
                threading.main_thread().join()
                held.put('/late')
            def work(threaded):
                global held
                held = connect().mutex('/m').lock()
                if threaded: threading.Thread(target=late).start()
            store = connect()
            for threaded in False, True:
                process = multiprocessing.get_context('fork').Process(target=work, args=[threaded])
                process.start()
                process.join()
                print(process.exitcode, store.mutex('/m').contenders(), bool(store.exists('/late')))
        """)
        self.finish(child, "0 [] False\n0 [] True\n")


class ServerTest(ZooKeeperCase):
    def test_an_outage_suspends_a_lock_and_reaches_listeners_and_the_log(self):
        store = self.enterContext(metastore.connect(self.url, session_timeout=2))
        held = self.enterContext(store.acquire("/r"))
        token, events, working = held.valid_token(), store.on_session_event(), threading.Event()
        held.on_change(
            lambda now: working.set() if now.state is LockState.HELD else working.clear()
        )
        self.assertTrue(working.wait(PATIENCE))
        with self.assertLogs("metastore.library", "WARNING") as logged:
            self.server.freeze()
            self.addCleanup(self.server.thaw)
            wait_until(lambda: not working.is_set())
            self.assertIsNone(held.valid_token())
            with self.assertRaises(metastore.UnavailableError):
                store.get("/a", timeout=0.05)
            with self.assertRaises((metastore.UnavailableError, metastore.TimedOutError)):
                metastore.connect(self.url, timeout=0.1)
            wait_until(lambda: logged.records)
        self.server.thaw()
        self.assertTrue(working.wait(PATIENCE))
        self.assertGreater(held.valid_token(), token)
        seen = [events.get(PATIENCE).type]
        while seen[-1] is not SessionEventType.SESSION_REESTABLISHED:
            seen.append(events.get(PATIENCE).type)
        self.assertIn(SessionEventType.SESSION_LOST, seen)

    def test_credentials_reach_the_server(self):
        login = metastore.Credentials(username="app", password="secret", acl="auth::cdrwa")
        with metastore.connect(self.url, credentials=login) as owner:
            stat = owner.put("/private", b"1").stat
        self.assertAlmostEqual(stat.modified, time.time(), delta=PATIENCE)
        self.assertRaises(metastore.PermissionDeniedError, self.store.get, "/private")
        endpoint = f"zk://{self.server.address()}"
        with metastore.connect(self.url, credentials={endpoint: login}) as owner:
            self.assertEqual(owner.get("/private").value, b"1")
