"""Finds a Java that can run Pulsar."""

import glob
import re
from pathlib import Path


def recent_java() -> str | None:
    """The path of a `java` of version 21 or later."""
    for java in sorted(glob.glob("/usr/lib/jvm/*/bin/java")):
        release = Path(java).parents[1] / "release"
        version = re.search(r'JAVA_VERSION="(\d+)', release.read_text() if release.exists() else "")
        if version and int(version[1]) >= 21:
            return java
    return None
