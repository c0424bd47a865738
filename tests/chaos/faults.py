"""Faults for real processes. Each lasts as long as its `with` block."""

import collections
import contextlib
import random
import signal
import time
from collections.abc import Iterator
from typing import TextIO

from tests import harness as servers
from tests.harness.links import Link, Rule

from .workers import Workers


class Nemesis:
    def __init__(self, workers: Workers, url: str, seed: int, log: TextIO) -> None:
        self.systems: list[servers.Server] = []
        self.counts: collections.Counter[str] = collections.Counter()
        self.diverged: set[str] = set()
        self.random = random.Random(seed)
        self._workers = workers
        self._url = url
        self._log = log

    def note(self, text: str) -> None:
        """Writes to the log, on the clock of the histories."""
        print(time.monotonic_ns(), text, file=self._log, flush=True)

    def inspect(self, system: servers.Server) -> None:
        """Notes the nodes that know their data to be wrong, before a restart makes them forget."""
        for node in range(system.nodes):
            if system.diverged(node) and system.front(node) not in self.diverged:
                self.diverged.add(system.front(node))
                self.note(f"node {node} of {system.addresses()} differs from its leader")

    def has_diverged(self, system: servers.Server) -> bool:
        return any(system.front(node) in self.diverged for node in range(system.nodes))

    def strike(self, system: servers.Server, longest: float) -> None:
        """Hurts a node of `system`, a worker, or both, for up to `longest` seconds."""
        self.inspect(system)
        of_node = self.random.choice([self.kill, self.stop, self.isolate, self.cut_from_peers])
        of_worker = self.random.choice([self.kill_worker, self.stop_worker, self.isolate_worker])
        hurt_node, hurt_worker = self.random.choice([(True, False), (False, True), (True, True)])
        node = system.leader() if self.random.random() < 0.6 else self.random.randrange(3)
        with contextlib.ExitStack() as faults:
            if hurt_node:
                self._count(of_node.__name__, f"node {node} of {system.addresses()}")
                faults.enter_context(of_node(system, node))
            if hurt_worker:
                index = self.random.randrange(len(self._workers.running))
                self._count(of_worker.__name__, f"worker {index}")
                faults.enter_context(of_worker(index))
            time.sleep(self.random.uniform(0.2, longest))
        self.note("healed")

    @contextlib.contextmanager
    def kill(self, system: servers.Server, node: int) -> Iterator[None]:
        system.kill(node)
        yield
        system.restart(node)

    @contextlib.contextmanager
    def stop(self, system: servers.Server, node: int) -> Iterator[None]:
        system.freeze(node)
        yield
        system.thaw(node)

    @contextlib.contextmanager
    def isolate(self, system: servers.Server, node: int) -> Iterator[None]:
        pid = system.pid(node)
        with self._cut([system], lambda link: link.node == node or link.dialed_by(pid)):
            yield

    @contextlib.contextmanager
    def cut_from_peers(self, system: servers.Server, node: int) -> Iterator[None]:
        """Clients still reach the node, which may go on believing that it leads."""
        pid = system.pid(node)

        def between_peers(link: Link) -> bool:
            return link.purpose != "client" and (link.node == node or link.dialed_by(pid))

        with self._cut([system], between_peers):
            yield

    @contextlib.contextmanager
    def kill_worker(self, index: int) -> Iterator[None]:
        """Its successor has the first URL, even after the migration."""
        self._workers.kill(self._workers.running[index])
        self._workers.add(self._url)
        yield

    @contextlib.contextmanager
    def stop_worker(self, index: int) -> Iterator[None]:
        worker = self._workers.running[index]
        worker.send_signal(signal.SIGSTOP)
        yield
        worker.send_signal(signal.SIGCONT)

    @contextlib.contextmanager
    def isolate_worker(self, index: int) -> Iterator[None]:
        pid = self._workers.running[index].pid
        with self._cut(self.systems, lambda link: link.dialed_by(pid)):
            yield

    @contextlib.contextmanager
    def _cut(self, systems: list[servers.Server], rule: Rule) -> Iterator[None]:
        all_links = [system.links for system in systems if system.links]
        for links in all_links:
            links.cut(rule)
        yield
        for links in all_links:
            links.heal(reset=self.random.random() < 0.5)

    def _count(self, fault: str, victim: str) -> None:
        self.counts[fault] += 1
        self.note(f"{fault}: {victim}")
