"""Our dispatcher in the place of Cosmos's group."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Mapping
from typing import Any

from corehooks.bridges.cosmos._bridge import CosmosBridge, is_ours, loaded_hosts, without_deprecated
from corehooks.core._config import build_callbacks
from corehooks.core._contract import HOOKS
from corehooks.core.check import examine, missing_hooks
from corehooks.run.group import CallbackGroup
from corehooks.run.hooks import Callback

# The built-ins cast, clip and swap in before Cosmos's callbacks look, and swap out after.
_BRIDGE_PRIORITY = {
    **dict.fromkeys(("on_training_step_start", "on_before_optimizer_step"), 1),
    **dict.fromkeys(("on_validation_start", "on_validation_step_start"), 1),
    **dict.fromkeys(("on_before_zero_grad", "on_validation_end"), -1),
}


class CallBackGroup(CallbackGroup[Any]):
    """Builds `config.trainer.callbacks` as Cosmos does, and gives each `.config` and `.trainer`.

    Cosmos's callbacks see just what its loop passes. Ours may stand among them, and go into one
    `CosmosBridge`, named "corehooks".
    """

    def __init__(self, config: Any, trainer: Any) -> None:
        entries = config.trainer.callbacks or {}
        if not isinstance(entries, Mapping):
            warnings.warn(
                "config.trainer.callbacks should be a dict.", DeprecationWarning, stacklevel=2
            )
            entries = {f"callback_{index}": entry for index, entry in enumerate(entries)}
        members: dict[str, Any] = {}
        ours: dict[str, Any] = {}
        for name, entry in entries.items():
            if entry is not None and "_target_" not in entry:
                warnings.warn(f"Callback {name!r} has no _target_, and is left out.", stacklevel=2)
            elif entry is not None and (callback := _build(name, entry)) is not None:
                native = not missing_hooks(callback) and Callback not in type(callback).__mro__
                (members if native else ours)[str(name)] = callback
                _set_config_and_trainer(name, callback, config, trainer, required=native)
        if ours:
            members["corehooks"] = bridge = CosmosBridge[Any](ours)
            vars(bridge)["priority"] = _BRIDGE_PRIORITY
            _set_config_and_trainer("corehooks", bridge, config, trainer, required=True)
        super().__init__(members)

    @property
    def _callbacks(self) -> list[Any]:
        """Cosmos's checkpointer reads this."""
        return list(self)

    def _check(self, name: str, callback: object) -> None:
        found = examine(callback, name, self._hooks)
        unknown, found.unknown_hooks = found.unknown_hooks, []
        found.raise_any(name)
        for complaint in unknown:
            hook = complaint.split()[0]
            warnings.warn(
                f"Callback {name!r} has {hook}, which is none of Cosmos's 28 hooks.", stacklevel=4
            )
            if hook not in HOOKS:  # A fork of the loop may fire it.
                setattr(self, hook, functools.partial(self._call_unknown, hook))

    def _call_unknown(self, hook: str, /, *args: Any, **kwargs: Any) -> None:
        for callback in self:
            if method := getattr(callback, hook, None):
                method(*args, **kwargs)


def _build(name: object, entry: Any) -> Any:
    hosts = [host for host in loaded_hosts() if hasattr(host, "instantiate")]
    if hosts and not is_ours(entry, name):
        return hosts[0].instantiate(entry)  # It leaves nested configs as its callbacks expect.
    return build_callbacks({name: without_deprecated(entry, name)}).get(str(name))


def _set_config_and_trainer(
    name: object, callback: Any, config: Any, trainer: Any, *, required: bool
) -> None:
    try:
        callback.config, callback.trainer = config, trainer
    except AttributeError as error:
        if required:
            raise TypeError(f"Callback {name!r} must let its config and trainer be set.") from error
