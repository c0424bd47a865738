"""The last commit, as a Meson subproject of a program outside the checkout."""

from tests.harness.base import ROOT
from tests.installed.outside import GREETING, OutsideTest

WRAP = f"""
[wrap-git]
url = file://{ROOT}
revision = HEAD

[provide]
dependency_names = metastore, metastore-c
"""

PROJECT = """
project('app', 'c', 'cpp', default_options: 'cpp_std=c++20')
executable('quickstart', 'quickstart.cc', dependencies: dependency('metastore'))
executable('logger', 'logger.cc', dependencies: dependency('metastore'))
executable('c', 'quickstart.c', dependencies: dependency('metastore-c'))
"""


class SubprojectTest(OutsideTest):
    def test_its_programs_run(self):
        self.copy("examples/quickstart.cc", "examples/c/quickstart.c", "tests/installed/logger.cc")
        self.write("subprojects/metastore.wrap", WRAP)
        self.write("meson.build", PROJECT)
        # Every backend must configure from here. Compiling them once more would cost minutes, so
        # this is the build that has them all turned off.
        self.sh(
            "meson setup build --buildtype=plain -Dunity=on -Dunity_size=100"
            " --force-fallback-for=metastore -Dmetastore:{zookeeper,sasl,oxia,etcd,rocksdb}=enabled"
        )
        self.sh("meson configure build -Dmetastore:{zookeeper,oxia,etcd,rocksdb}=disabled")
        self.sh('ninja -C build -j "$(nproc)" quickstart logger c')
        self.assertRegex(self.sh("build/quickstart"), GREETING)
        self.assertRegex(self.sh("build/c"), GREETING)
        self.assertRegex(self.sh("build/logger"), r"^mine: \S")
