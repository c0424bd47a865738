"""The README's code is the example's, its commands run, and what the docs point to exists."""

import re
import shlex
import subprocess
import tempfile
import unittest

from tests import harness
from tests.harness.base import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
SOURCE_FILE = re.compile(r"[\w.*/-]+\.(h|cc|py|proto|md)")


def block(language):
    (text,) = re.findall(rf"```{language}\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    return text.splitlines()


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def source_paths(text):
    """The code spans that name a source file, or anything in one of the checkout's folders."""
    for span in re.findall(r"`([^`]+)`", text):
        folder, slash, _ = span.partition("/")
        in_checkout = slash and folder.isalpha() and folder != "build" and (ROOT / folder).is_dir()
        if in_checkout or SOURCE_FILE.fullmatch(span):
            yield span


def exists(path):
    """A public header may be named as a program includes it, or by its file name alone."""
    folders = [ROOT, ROOT / "include", ROOT / "include/metastore"]
    return any(any(folder.glob(path.rstrip("/"))) for folder in folders)


class ReadmeTest(unittest.TestCase):
    def test_its_code_is_taken_from_the_quickstart_which_runs(self):
        example = iter((ROOT / "examples/quickstart.cc").read_text().splitlines())
        for line in block("cpp"):
            self.assertIn(line, example)
        output = subprocess.check_output([harness.built("examples/quickstart")], timeout=60)
        self.assertRegex(output, rb"^hello\nlocked, fencing token \d+\n$")

    def test_its_commands_print_what_it_shows(self):
        folder = self.enterContext(tempfile.TemporaryDirectory())
        output = None
        for line in block("console"):
            if line.startswith("$ build/metastore "):
                words = [harness.command(), *shlex.split(line)[2:]]
                output = subprocess.check_output(words, cwd=folder, text=True, timeout=60)
            else:
                self.assertEqual(output, line)


class DocsTest(unittest.TestCase):
    def test_links_lead_somewhere(self):
        for page in PAGES:
            for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
                with self.subTest(page=page.name, link=f"{path}#{anchor}"):
                    target = page.parent / path if path else page
                    self.assertTrue(target.exists())
                    if anchor:
                        self.assertIn(anchor, anchors(target))

    def test_source_paths_exist(self):
        named = [(page.name, path) for page in PAGES for path in source_paths(prose(page))]
        self.assertGreater(len(named), 100)
        self.assertEqual([(page, path) for page, path in named if not exists(path)], [])

    def test_a_stale_path_is_noticed(self):
        text = "`core/gone.h`, `gone/x.cc`, `tests/gone`, `store.h`, `tests/sim`, `/app/x`, `db/`"
        stale = [path for path in source_paths(text) if not exists(path)]
        self.assertEqual(stale, ["core/gone.h", "gone/x.cc", "tests/gone"])

    def test_the_code_map_names_real_code(self):
        text = prose(ROOT / "docs/code-map.md")
        # A table's cell with a name, followed by one with its file.
        placed = re.findall(r"\| `([\w:]+)` \| `([\w/]+\.(?:h|cc))` \|", text)
        self.assertGreater(len(placed), 50)
        for name, file in placed:
            with self.subTest(name=name, file=file):
                words = set(re.findall(r"\w+", (ROOT / file).read_text()))
                self.assertLessEqual(set(name.split("::")), words)

        folders = ["include", "core", "locks", "recipes", "migration"]
        files = [file for folder in folders for file in (ROOT / folder).rglob("*.[hc]*")]
        words = {word for file in files for word in re.findall(r"\w+", file.read_text())}
        names = {part for name in re.findall(r"`([\w:]+)`", text) for part in name.split("::")}
        self.assertEqual(names - words, set())
