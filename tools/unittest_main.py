"""Runs one file of Python tests, and reports to $GTEST_OUTPUT as a GoogleTest program would."""

import json
import os
import sys
import unittest
from pathlib import Path


class Result(unittest.TextTestResult):
    passed: list[unittest.TestCase] = []

    def addSuccess(self, test: unittest.TestCase) -> None:
        super().addSuccess(test)
        self.passed.append(test)


def main(file: str) -> int:
    report = Path(os.environ.pop("GTEST_OUTPUT").removeprefix("json:"))
    module = file.removesuffix(".py").replace("/", ".")
    try:
        tests = unittest.defaultTestLoader.loadTestsFromName(module)
    except unittest.SkipTest as reason:
        cases = [{"name": f"* ({reason})", "result": "SKIPPED"}]
        succeeded = True
    else:
        runner = unittest.TextTestRunner(verbosity=2, resultclass=Result)  # type: ignore[arg-type]
        result = runner.run(tests)
        failed = [test for test, _ in result.failures + result.errors] + result.unexpectedSuccesses
        cases = [{"name": test.id(), "result": "COMPLETED"} for test in Result.passed]
        cases += [{"name": test.id(), "failures": "yes"} for test in failed]
        cases += [{"name": f"{t.id()} ({why})", "result": "SKIPPED"} for t, why in result.skipped]
        succeeded = result.wasSuccessful()
    for case in cases:
        case["name"] = case["name"].replace(f"{module}.", "")
    report.write_text(json.dumps({"testsuites": [{"name": Path(file).stem, "testsuite": cases}]}))
    return 0 if succeeded else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
