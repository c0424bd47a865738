"""`servers` is the name by which tests, benchmarks and demos know the harness."""

from . import harness as servers

__all__ = ["servers"]
