"""What the tests of the Python package share."""

import itertools
import time
import unittest
from collections.abc import Callable

import metastore

PATIENCE = 60
_stores = itertools.count()


def wait_until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        if time.monotonic() > deadline:
            raise AssertionError("the condition never held")
        time.sleep(0.005)


class TwoClients(unittest.TestCase):
    def setUp(self) -> None:
        self.url = f"memory:python{next(_stores)}"
        self.store = self.enterContext(metastore.connect(self.url, name="store"))
        self.other = self.enterContext(metastore.connect(self.url, name="other"))

    def wait_for_contenders(self, count: int) -> None:
        wait_until(lambda: len(self.store.mutex("/m").contenders()) == count)
