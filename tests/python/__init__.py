"""Makes `import metastore` find the checkout's package and the built library, in children too."""

import os
import sys

from tests.harness.base import ROOT, built

PACKAGE_FOLDER = ROOT / "bindings/python"

sys.path.insert(0, str(PACKAGE_FOLDER))
os.environ["PYTHONPATH"] = str(PACKAGE_FOLDER)
os.environ["METASTORE_LIBRARY"] = str(built("libmetastore.so.1"))
