"""Starts real servers on loopback, for tests, benchmarks and the demo.

    with servers.start("zookeeper", nodes=3) as ensemble:
        url = ensemble.new_url()
        ensemble.kill(ensemble.leader())

A kind is a module of this package whose `Server` class derives from `base.Server`.
"""

import importlib

from .base import MissingProgram, Server, built, command, reserve_port

__all__ = ["MissingProgram", "Server", "built", "command", "reserve_port", "start"]


def start(kind: str, nodes: int = 1, **settings: str) -> Server:
    """Returns once every node serves. The caller stops it, best by a `with` statement.

    The setting links="relayed" sends all traffic through `Server.links`, which can cut it.
    """
    relayed = settings.pop("links", "") == "relayed"
    server: Server = importlib.import_module(f"{__name__}.{kind}").Server(nodes, settings)
    if relayed:
        # Only this needs psutil, which the demo does without.
        from .links import Links

        server.links = Links()
    try:
        server.start()
    except BaseException:
        server.stop()
        raise
    return server
