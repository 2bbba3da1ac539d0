"""The life of an EMACallback's average: waiting, loaded, averaging, and applied to the model."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Set
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from corehooks._torch import collectives, module_utils
from corehooks._torch.optimizers import optimizer_in_eval_mode, set_optimizer_to_eval_mode
from corehooks._torch.tensors import has_memory, local
from corehooks.callbacks import _ema_settings
from corehooks.callbacks._ema_settings import Settings
from corehooks.ema import _importers
from corehooks.ema._entries import check_patterns
from corehooks.ema._raw_weights import RawWeights
from corehooks.ema.average import EMA
from corehooks.ema.decay import describe, has_forgotten_half
from corehooks.ops._validate import is_whole

_SAMPLES = 16  # Of each parameter, to tell whether the next fit has the same weights.


@dataclass
class Waiting:
    """Training has not reached `start_iter`."""

    may_preview: bool = False
    """Whether a validation scores `start_from`, as it does before any training."""


@dataclass
class Loaded:
    """The callback has an average's state, but has not seen the model."""

    state: Mapping[str, Any]
    raw: RawWeights | None = None


@dataclass
class Averaging:
    """The model has its raw weights."""

    ema: EMA
    raw: RawWeights | None = None
    """After Applied, until the optimizer is known and has its masters back too."""
    left_with: dict[str, Tensor] | None = None
    """Between two fits, a sample of the weights as the first left them."""
    was_passed_over: bool = False
    """Whether the run ended with its raw weights, as the average was still mostly its start."""


@dataclass
class Applied:
    """The model has the average, and the raw weights wait on the CPU."""

    ema: EMA
    raw: RawWeights


Stage = Waiting | Loaded | Averaging | Applied


def stage_in(pickled: Mapping[str, Any]) -> Stage:
    """The stage that an EMACallback's pickle describes."""
    raw = None if pickled["raw"] is None else RawWeights(*pickled["raw"])
    if (ema := pickled["ema"]) is None:
        is_loaded = pickled["loaded"] is not None
        return Loaded(pickled["loaded"], raw) if is_loaded else Waiting(pickled["may_preview"])
    if raw is not None and not raw.is_back:
        return Applied(ema, raw)
    return Averaging(ema, raw, pickled.get("left_with"), pickled.get("was_passed_over", False))


class Lifecycle:
    """Moves an average from one stage to the next. It is the `Average` that `Result` asks about."""

    def __init__(self, settings: Settings, stage: Stage) -> None:
        self.settings, self.stage = settings, stage
        self.is_training = False

    @property
    def ema(self) -> EMA | None:
        return self.stage.ema if isinstance(self.stage, Averaging | Applied) else None

    @property
    def raw(self) -> RawWeights | None:
        return None if isinstance(self.stage, Waiting) else self.stage.raw

    def load(self, state: Mapping[str, Any], raw: RawWeights | None) -> None:
        """Takes an EMA's state, and the raw weights if the saved model had the average."""
        _ema_settings.check_count(state, len(self.settings.decays))
        if (ema := self.ema) is None:
            self.stage = Loaded(state, raw)
        else:
            ema.load_state_dict(_ema_settings.fit_to_exclude(state, ema.tracked))
            self.stage = Averaging(ema) if raw is None else Applied(ema, raw)

    def bind(self, model: nn.Module) -> EMA | None:
        """Builds the average from state that was loaded before the model was known."""
        if isinstance(loaded := self.stage, Loaded):
            ema = self._new_ema(model)
            ema.load_state_dict(_ema_settings.fit_to_exclude(loaded.state, ema.tracked))
            self.stage = Averaging(ema) if loaded.raw is None else Applied(ema, loaded.raw)
            self.settings.free_start_from()
        return self.ema

    def start_if_due(self, model: nn.Module, iteration: int, optimizer: object = None) -> bool:
        """Starts from the weights that this step begins with, and says whether it did."""
        is_due = isinstance(self.stage, Waiting) and iteration >= self.settings.start_iter
        if not is_due or _has_lazy_layers(model):
            return False
        self.stage = Averaging(self._started_ema(model, iteration, optimizer))
        self.settings.free_start_from()
        return True

    def check_before_waiting(self, model: nn.Module) -> None:
        """Raises now for what would keep it from starting hours later."""
        self.stage, exclude = Waiting(), self.settings.ema_options["exclude"]
        if not _has_lazy_layers(model):
            check_patterns(model, exclude)
            if self.settings.start_from is not None:
                _importers.check_source(model, self.settings.start_from[0], exclude)

    def averages_another(self, model: nn.Module) -> bool:
        return self.ema is not None and self.ema.tracked.model is not module_utils.unwrap(model)

    def was_left_with_other_weights(self, model: nn.Module, run: collectives.Ranks) -> bool:
        """Whether any weights were loaded or initialised since the last fit. A collective."""
        stage, differs = self.stage, self.averages_another(model)
        if isinstance(stage, Applied):
            differs = differs or not stage.raw.model_has_an_average(stage.ema)
        elif isinstance(stage, Averaging) and stage.left_with is not None:
            now, then = _sample_of(model), stage.left_with
            differs |= not all(torch.equal(now[n], then[n]) for n in now.keys() & then.keys())
        return any(collectives.gather(run, differs)) if self.ema is not None else False

    def begin_training(self) -> None:
        """Gives the model its raw weights back, unless others were loaded, which then train on."""
        self.is_training = True
        if isinstance(stage := self.stage, Applied):
            stage.raw.put_back(stage.ema)
        if isinstance(stage, Averaging | Applied):
            self.stage = Averaging(
                stage.ema, stage.raw if stage.raw and stage.raw.is_back else None
            )

    def forget_raw_weights(self) -> None:
        """Drops the raw weights that were put back, once a step has moved the model on."""
        if isinstance(self.stage, Averaging | Applied) and self.stage.raw is not None:
            self.stage = Averaging(self.stage.ema)

    def end_training(self) -> None:
        if self.is_training and isinstance(self.stage, Averaging):
            self.stage.left_with = _sample_of(self.stage.ema.tracked.model)
        self.is_training = False

    def follow_the_model(self) -> None:
        """During training, follows any change of the model, and waits for updates on the CPU."""
        if self.ema is not None and self.is_training:
            self.ema.synchronize()

    # What `Result` asks.

    @property
    def apply_at_end(self) -> bool | None:
        return self.settings.apply_at_end

    @property
    def index(self) -> int:
        return self.settings.validate_with or 0

    def describe_decays(self) -> str:
        """The decays, in words that are the same in every process."""
        return ", ".join(map(describe, self.settings.decays))

    def parameter_ids(self) -> Set[int]:
        """The ids of the parameters that have an average.

        There are none until the first update, as the average is only an old copy.
        """
        ema = self.ema
        return ema.tracked.parameter_ids if ema is not None and ema.num_updates else frozenset()

    def weights(self) -> dict[str, Tensor]:
        """The model's own tensors that the average takes the place of."""
        if self.ema is None or self.is_applied():
            return {}
        self.ema.synchronize(may_drop=self.is_training)
        module_utils.reshard_each(self.ema.tracked.sharded_modules)
        return {entry.name: entry.tensor for entry in self.ema.tracked.entries}

    def can_be_scored(self) -> bool:
        stage = self.stage
        if self.settings.validate_with is None:
            return False
        if isinstance(stage, Waiting):
            return stage.may_preview and self.settings.start_from is not None
        was_passed_over = isinstance(stage, Averaging) and stage.was_passed_over
        return bool(self.parameter_ids()) and not was_passed_over

    def is_mostly_its_start(self) -> bool:
        """Whether the average is more than half its starting copy, against the user's wish."""
        ema, settings = self.ema, self.settings
        if ema is None or settings.apply_at_end or settings.has_start_from:
            return False
        was_imported = ema.num_updates > ema.steps  # As `load_average` leaves it without a count.
        return not (was_imported or has_forgotten_half(settings.decays[self.index], ema.steps))

    def would_start_late(self, iteration: int) -> bool:
        """Whether the average would start afresh, in a run that is past its first step."""
        is_late = iteration > self.settings.start_iter + 1  # A loop may count from 1.
        return is_late and isinstance(self.stage, Waiting) and self.settings.start_from is None

    def is_applied(self) -> bool:
        return isinstance(self.stage, Applied)

    @contextmanager
    def swapped(self, model: nn.Module, index: int | None = None) -> Iterator[None]:
        """Swaps in an average: by default that of `validate_with`, unless it is applied already."""
        if index is None and self.is_applied():
            yield  # What was changed since, such as BatchNorm's statistics, stays as it is.
            return
        self.follow_the_model()
        # A preview is only for now, as a resume may yet come, and win.
        ema = self.ema or self._started_ema(model, 0)
        device = self.settings.backup_device or "cpu"
        with ema.swapped(self.index if index is None else index, backup_device=device):
            yield

    def apply(self) -> None:
        if isinstance(stage := self.stage, Averaging):
            # Or a schedule-free optimizer's eval() would later rewrite the average.
            set_optimizer_to_eval_mode(stage.ema.optimizer)
            raw = stage.raw or RawWeights.of(stage.ema)
            raw.apply(stage.ema, self.index)
            self.stage = Applied(stage.ema, raw)

    def keep_raw_weights(self) -> None:
        if isinstance(self.stage, Averaging):
            self.stage.was_passed_over = True

    def _new_ema(self, model: nn.Module, optimizer: object = None) -> EMA:
        ema = EMA(model, self.settings.decays, optimizer=optimizer, **self.settings.ema_options)
        ema.side_stream, ema.has_a_callback = self.settings.side_stream, True
        return ema

    def _started_ema(self, model: nn.Module, iteration: int, optimizer: object = None) -> EMA:
        ema = self._new_ema(model, optimizer)
        if self.settings.start_from is not None:
            source, steps = self.settings.start_from
            ema.load_average(source, steps=steps, run_steps=iteration)
        return ema


class ValidationSwap:
    """Keeps an average in the model from the start of a validation to its end."""

    def __init__(self, life: Lifecycle) -> None:
        self._life = life
        self._blocks: ExitStack | None = None

    def begin(self, model: nn.Module) -> None:
        self._blocks, ema = ExitStack(), self._life.ema
        # A schedule-free optimizer rewrites the weights in eval(), so that must come first.
        self._blocks.enter_context(optimizer_in_eval_mode(ema and ema.optimizer))
        self._blocks.enter_context(self._life.swapped(model))

    def end(self) -> None:
        if self._blocks is not None:
            self._blocks.close()
        self._blocks = None

    @contextmanager
    def paused(self, model: nn.Module) -> Iterator[None]:
        """A block with the raw weights, after which a validation has the average again."""
        was_open = self._blocks is not None
        self.end()
        try:
            yield
        finally:
            if was_open:
                self.begin(model)


def _has_lazy_layers(model: nn.Module) -> bool:
    """They have no values until the first forward pass."""
    return any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers())))


def _sample_of(model: nn.Module) -> dict[str, Tensor]:
    """Some values of each parameter, in bf16, so that a cast or a move changes none."""
    sample = {}
    for name, tensor in module_utils.live_tensors(model).items():
        shard = local(tensor).detach()
        is_readable = shard.is_floating_point() and has_memory(shard) and is_whole(shard)
        if isinstance(tensor, nn.Parameter) and is_readable:
            values = shard.reshape(-1)[:: max(1, shard.numel() // _SAMPLES)]
            sample[name] = values.to("cpu", torch.bfloat16, copy=True)
    return sample
