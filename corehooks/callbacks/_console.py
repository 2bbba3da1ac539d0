"""Messages through `logging` that show by default and do not tear a progress bar."""

from __future__ import annotations

import logging
import sys

from tqdm import tqdm

_logger = logging.getLogger("corehooks")


def say(message: str) -> None:
    if _logger.level == logging.NOTSET:
        _logger.setLevel(logging.INFO)
    if _logger.isEnabledFor(logging.INFO):
        with tqdm.external_write_mode(file=sys.stderr):
            if _logger.hasHandlers():
                _logger.info("%s", message)
            else:  # Logging's own last resort shows only warnings.
                print(message, file=sys.stderr, flush=True)
