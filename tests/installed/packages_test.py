"""The Debian packages, which `.ci/run install` has installed, from outside the checkout."""

import shlex
import sys

from tests import harness
from tests.harness.base import ROOT
from tests.installed.outside import GREETING, OutsideTest

PACKAGES = "libmetastore1 libmetastore-dev metastore-cli python3-metastore"

SNIPPET = """
import metastore

with metastore.connect("memory:") as store, store.mutex("/m").lock() as held:
    store.put("/a", b"1")
    print(store.get("/a").value, held.valid_token())
"""


class PkgConfigTest(OutsideTest):
    def build(self, source, compiler="g++ -std=c++20", modules="metastore"):
        """Makes ./program. ccache needs a step that only compiles."""
        self.sh(f"ccache {compiler} -c {source} -o program.o $(pkg-config --cflags {modules})")
        self.sh(f"{compiler} program.o -o program $(pkg-config --libs {modules})")

    def test_c(self):
        self.copy("examples/c/quickstart.c")
        self.assertNotIn("absl", self.sh("pkg-config --cflags --libs metastore-c"))
        for module in "metastore-c", "metastore":
            self.build("quickstart.c", "gcc -std=c99 -pedantic -Wall -Werror", module)
            self.assertRegex(self.sh("./program"), GREETING)

    def test_cxx17(self):
        self.copy("examples/c/cxx17.cc")
        self.build("cxx17.cc", "g++ -std=c++17 -pedantic -Wall -Werror", "metastore-c")
        self.assertRegex(self.sh("./program"), GREETING)

    def test_asio(self):
        self.copy("examples/asio.cc")
        # g++ has faults with coroutines that show only when it optimises.
        self.build("asio.cc", "g++ -std=c++20 -O2")
        self.assertRegex(self.sh("./program"), GREETING)

    def test_a_logger(self):
        self.copy("tests/installed/logger.cc")
        self.build("logger.cc")
        self.assertRegex(self.sh("./program"), r"^mine: \S")

    def test_zookeepers_threaded_client_in_either_order(self):
        self.copy("tests/installed/beside_zookeeper.cc")
        self.sh("ccache g++ -std=c++20 -c beside_zookeeper.cc $(pkg-config --cflags metastore)")
        # Debian's development packages of the two clients conflict, and have the same headers.
        ours, theirs = "$(pkg-config --libs metastore)", "-l:libzookeeper_mt.so.2"
        with harness.start("zookeeper") as server:
            for path, libraries in ("/a", f"{ours} {theirs}"), ("/b", f"{theirs} {ours}"):
                self.sh(f"g++ beside_zookeeper.o -o program {libraries}")
                output = self.sh(f"timeout 60 ./program {server.address()} {path}")
                self.assertEqual(output, "theirs\nours\n")

    def test_the_api_of_the_first_release(self):
        self.copy("tests/compatibility/*.cc", "tests/compatibility/*.h")
        self.sh("printf '#include \"%s\"\\n' *_test.cc >all.cc")
        self.build("all.cc", modules="metastore gtest_main")
        self.assertRegex(self.sh("./program"), r"\[  PASSED  \] \d\d+ tests")

    def test_the_command_moves_running_workers(self):
        self.copy("examples/demo_worker.cc")
        self.build("demo_worker.cc")
        # The demo takes both programs from what it thinks is a build folder.
        self.sh("mkdir cli examples; ln -s /usr/bin/metastore cli; mv program examples/demo_worker")
        self.env.update(METASTORE_BUILD=str(self.folder), PYTHONPATH=str(ROOT))
        output = self.sh(f"{shlex.quote(sys.executable)} -m examples.demo")
        self.assertRegex(output, r"[1-9]\d+ writes acknowledged, 0 lost")


class CMakeTest(OutsideTest):
    def build(self, languages, find, target, *sources):
        lines = ["cmake_minimum_required(VERSION 3.16)", f"project(app {languages})"]
        lines += ["set(CMAKE_CXX_STANDARD 17)", f"find_package(metastore 0.1 REQUIRED {find})"]
        for source in sources:
            self.copy(source)
            name = source.rpartition("/")[2]
            program = name.partition(".")[0]
            lines += [f"add_executable({program} {name})"]
            lines += [f"target_link_libraries({program} {target})"]
        self.write("CMakeLists.txt", "\n".join(lines))
        self.env.update(CMAKE_C_COMPILER_LAUNCHER="ccache", CMAKE_CXX_COMPILER_LAUNCHER="ccache")
        self.sh("cmake -B build -G Ninja")
        return self.sh("ninja -C build -j1 -v")

    def test_cxx20_and_a_logger(self):
        sources = "examples/quickstart.cc", "tests/installed/logger.cc"
        self.build("CXX", "", "metastore::metastore", *sources)
        self.assertRegex(self.sh("build/quickstart"), GREETING)
        self.assertRegex(self.sh("build/logger"), r"^mine: \S")

    def test_cxx17_gets_neither_abseil_nor_cxx20(self):
        commands = self.build("CXX", "COMPONENTS c", "metastore::c", "examples/c/cxx17.cc")
        self.assertNotRegex(commands, r"absl|spdlog|\+\+20")
        self.assertRegex(self.sh("build/cxx17"), GREETING)

    def test_a_project_of_c_alone_may_use_the_main_target(self):
        self.build("C", "", "metastore::metastore", "examples/c/quickstart.c")
        self.assertRegex(self.sh("build/quickstart"), GREETING)


class ContentsTest(OutsideTest):
    def test_python(self):
        self.write("snippet.py", SNIPPET)
        self.assertRegex(self.sh("/usr/bin/python3 snippet.py"), r"^b'1' \d+\n$")

    def test_the_optimised_library_has_the_listed_exports(self):
        self.copy("packaging/exports.py")
        library = "$(pkg-config --variable=libdir metastore)/libmetastore.so.1"
        found = self.sh(f"/usr/bin/python3 exports.py list {library}")
        self.assertEqual(found, (ROOT / "packaging/exports.txt").read_text())

    def test_every_package_has_the_version_of_the_command(self):
        versions = self.sh(f"dpkg-query -W -f '${{Version}}\\n' {PACKAGES}").split()
        self.assertEqual(versions, [self.sh("/usr/bin/metastore --version").split()[-1]] * 4)

    def test_the_command_has_a_manual_page_and_completion(self):
        files = self.sh("dpkg-query -L metastore-cli").split()
        self.assertIn("/usr/share/man/man1/metastore.1.gz", files)
        self.assertIn("/usr/share/bash-completion/completions/metastore.bash", files)

    def test_a_programs_package_would_depend_on_the_library(self):
        self.copy("examples/c/quickstart.c")
        self.write("debian/control", "")
        self.sh("gcc quickstart.c $(pkg-config --cflags --libs metastore-c)")
        self.assertRegex(self.sh("dpkg-shlibdeps -O a.out"), r"libmetastore1 \(>= \d")
