"""What a run freezes, unfreezes or puts in another mode, which a resume has to repeat."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from corehooks._torch import module_utils
from corehooks._torch.optimizers import parameters_of
from corehooks.train._step_runner import StepRunner


class Freezing:
    """Saves and restores the flags that have changed since the run's start.

    Those are `requires_grad` and the modules' `training`. Any other flag is the script's to set.
    """

    def __init__(self, runner: StepRunner) -> None:
        self._runner = runner
        # Weak, so that a layer which the run replaces is freed.
        self._modules = {n: weakref.ref(m) for n, m in module_utils.named_modules(runner.model)}
        self._modes = self._live_modes()
        # None for a flag that a resume has set, so that it is saved again.
        self._first_modes: dict[str, bool | None] = dict(self._modes)
        self._first_requires_grad: dict[str, bool | None] = dict(self._requires_grad())

    def note_modes(self) -> None:
        """Records the modes in which training goes on.

        A save does not look for itself, since an error or a `break` may have cut an evaluation
        short. A model that is in eval mode as a whole is being evaluated too.
        """
        if self._runner.model.training:
            self._modes = self._live_modes()

    def state_dict(self) -> dict[str, dict[str, bool]]:
        return {
            "requires_grad": _changed(self._requires_grad(), self._first_requires_grad),
            "training": _changed(self._modes, self._first_modes),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        parameters = self._parameters()
        modules = dict(module_utils.named_modules(self._runner.model))
        for name, flag in state["requires_grad"].items():
            if name in parameters:
                parameters[name].requires_grad, self._first_requires_grad[name] = flag, None
        for name, flag in state.get("training", {}).items():
            if name in modules:
                modules[name].training, self._first_modes[name] = flag, None
        self.note_modes()

    def _parameters(self) -> dict[str, Tensor]:
        """The model's parameters, and then the optimizer's other parameters by their number."""
        tensors = module_utils.live_tensors(self._runner.model)
        inside = set(map(id, tensors.values()))
        outside = [each for each in parameters_of(self._runner.optimizer) if id(each) not in inside]
        named: dict[str, Tensor] = {n: t for n, t in tensors.items() if isinstance(t, Parameter)}
        return named | {f"outside/{number}": each for number, each in enumerate(outside)}

    def _requires_grad(self) -> dict[str, bool]:
        return {name: each.requires_grad for name, each in self._parameters().items()}

    def _live_modes(self) -> dict[str, bool]:
        modules = self._modules.items()
        return {name: module.training for name, ref in modules if (module := ref()) is not None}


def _changed(flags: Mapping[str, bool], first: Mapping[str, bool | None]) -> dict[str, bool]:
    return {name: flag for name, flag in flags.items() if flag != first.get(name, flag)}
