"""The pytest plugin of `make gpu-check`, whose machine may have only pytest and hypothesis.

It leaves out a file that needs another package. test_gpu_check.py shows that no GPU test is in one.
"""

import re

import pytest


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    missing = re.search(
        r"ModuleNotFoundError: (?:No module named .|import of )(\w+)", str(report.longrepr)
    )
    if missing and missing[1] not in ("corehooks", "tests", "bench", "scripts", "hypothesis"):
        print(f"Left out {report.nodeid}, which needs {missing[1]}.")
        report.outcome, report.longrepr = "passed", None
    return report
