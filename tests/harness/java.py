"""Finds a Java that can run Pulsar. Run as a program, it prints that, or says what to install."""

import glob
import os
import re
import shutil
import sys
from pathlib import Path

MISSING = (
    "Pulsar needs Java 21 or later, and there is no such JDK in $JAVA_HOME, on the PATH or in"
    " /usr/lib/jvm. Install openjdk-21-jdk-headless, or on Debian 12, which lacks it, unpack"
    " Eclipse Temurin 21 and set $JAVA_HOME"
)


def recent_java() -> str | None:
    """The path of the `java` of a JDK of version 21 or later."""
    homes = [Path(home) for home in [os.environ.get("JAVA_HOME")] if home]
    homes += [Path(java).resolve().parents[1] for java in [shutil.which("java")] if java]
    homes += map(Path, sorted(glob.glob("/usr/lib/jvm/*")))
    for home in homes:
        release = home / "release"
        version = re.search(r'JAVA_VERSION="(\d+)', release.read_text() if release.exists() else "")
        if version and int(version[1]) >= 21 and (home / "bin/javac").exists():
            return str(home / "bin/java")
    return None


if __name__ == "__main__":
    print(recent_java() or sys.exit(MISSING))
