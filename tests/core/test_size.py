"""The core stays small."""

import pytest

from tests.helpers import python

PLAIN = """
class Plain:
    def on_train_start(self, model, iteration=0): ...
corehooks.CallbackGroup([Plain()]).on_train_start(None)
"""
BAR = """
from corehooks.callbacks import ProgressBarCallback
corehooks.CallbackGroup([ProgressBarCallback()])
"""
COUNT = """
files = [getattr(m, "__file__", None) for n, m in sys.modules.items() if n.startswith("corehooks")]
print(sum(len(open(file).readlines()) for file in files if file))
"""


@pytest.mark.parametrize(("program", "most"), [(PLAIN, 2400), (BAR, 4000)], ids=["plain", "bar"])
def test_the_lines_of_ours_that_a_group_loads(program, most):
    assert 1000 < int(python("-c", f"import sys, corehooks{program}{COUNT}").stdout) < most
