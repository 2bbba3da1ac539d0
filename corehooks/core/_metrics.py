"""Pickles from the first release look for these here."""

from corehooks._metrics.store import Metrics, _Total

__all__ = ["Metrics", "_Total"]
