"""The probe that names a ZooKeeper port without TLS, against imitations of ports that have it."""

import contextlib
import itertools
import socketserver
import threading

from tests.cli.harness import CommandTest
from tests.harness import base


class WrongPortTest(CommandTest):
    kind = None

    def refusal_by(self, handle):
        """The error of a TLS client at a port that gives each connection to `handle`."""
        server = socketserver.ThreadingTCPServer(
            (base.HOST, 0), lambda connection, *_: handle(connection)
        )
        with server:
            threading.Thread(target=server.serve_forever).start()
            try:
                self.url = f"zk://{base.HOST}:{server.server_address[1]}/store?tls=true"
                return self.error(5, "--timeout", "3s", "get", "/a")
            finally:
                server.shutdown()

    def test_a_full_server_that_has_room_for_a_moment_is_not_called_plain(self):
        for admitted in (1, 2):
            numbers = itertools.count()

            def handle(connection, numbers=numbers, admitted=admitted):
                # TLS waits for the rest of a record, and a full server hangs up.
                with contextlib.suppress(OSError):
                    if next(numbers) == admitted:
                        while connection.recv(4096):
                            pass

            with self.subTest(admitted=admitted):
                self.assertNotIn(": has no TLS", self.refusal_by(handle))

    def test_a_proxy_that_gives_up_after_a_second_is_not_called_plain(self):
        def handle(connection):
            connection.settimeout(1)
            with contextlib.suppress(OSError):
                connection.recv(4096)
                threading.Event().wait(1)

        self.assertNotIn(": has no TLS", self.refusal_by(handle))
