"""The parts of a run that only some callbacks need. Each loads on first use."""

from typing import TYPE_CHECKING

from corehooks.core._lazy import lazy_names

if TYPE_CHECKING:
    from corehooks.run._firing import FiringCheck as FiringCheck
    from corehooks.run._media import flatten as flatten
    from corehooks.run._metrics import StandardMetrics as StandardMetrics
    from corehooks.run.step import SkipDecision as SkipDecision
else:
    _HOMES = {
        "FiringCheck": "run._firing",
        "flatten": "run._media",
        "StandardMetrics": "run._metrics",
        "SkipDecision": "run.step",
    }
    __getattr__ = lazy_names(globals(), _HOMES)
