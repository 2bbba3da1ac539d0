"""corehooks callbacks inside NVIDIA Cosmos.

Cosmos has had several package names, so this imports none, and uses the one that is loaded.
"""

from __future__ import annotations

import functools
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from operator import attrgetter
from typing import Any

from typing_extensions import Self

from corehooks._checkpoint import embedded
from corehooks._storage.files import Location
from corehooks._torch import module_utils
from corehooks._torch.optimizers import refuse_spikes_behind
from corehooks.bridges import _storage
from corehooks.bridges._base import Bridge
from corehooks.bridges._wrapping import wrap
from corehooks.bridges.cosmos._layout import Layout
from corehooks.core._config import build_callbacks, locate
from corehooks.core.protocols import B, M, Opt
from corehooks.run.run import Requests, Run

_KEY = embedded.KEY
_DEPRECATED = ("config", "trainer")


def loaded_hosts() -> list[Any]:
    named = (
        module for name, module in list(sys.modules.items()) if name.endswith("utils.callback")
    )
    return [module for module in named if {"Callback", "CallBackGroup"} <= vars(module).keys()]


@functools.cache
def _subclass_of(bases: tuple[type, ...]) -> type:
    """A subclass of the bridge and of Cosmos's Callback, which older releases require."""
    return type(bases[0].__name__, bases, {"__module__": bases[0].__module__})


def is_ours(entry: Any, name: object) -> bool:
    if not (isinstance(entry, Mapping) and "_target_" in entry):
        return False
    target = locate(entry["_target_"], f"Callback {name!r}")
    return getattr(target, "__module__", "").startswith("corehooks.")


def without_deprecated(entry: Any, name: object) -> Any:
    if not is_ours(entry, name) or not set(_DEPRECATED) & set(entry):
        return entry
    warnings.warn(
        f"Callback {name!r} needs no config= or trainer=. Remove them.", FutureWarning, stacklevel=4
    )
    return {key: entry[key] for key in entry if key not in _DEPRECATED}


class CosmosBridge(Bridge[M, B, Opt]):
    """A `_target_` in `config.trainer.callbacks`. Its callbacks may be `_target_` entries too."""

    _HOST = "Cosmos"
    _KEEPING = "in place"  # Cosmos deletes no checkpoint.
    config: Any = None
    _trainer: Any = None
    _last_step: tuple[Any, ...] = ()  # What a requested save needs.
    _step_end: tuple[Any, ...] | None = None  # Its arguments, once the optimizer has stepped.
    _state: dict[str, Any] | None = None  # On its way into or out of Cosmos's own file.
    _state_folder: Location | None = None  # Where the state goes, if not into Cosmos's file.
    _stepped = False

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        theirs = [host.Callback for host in loaded_hosts() if not issubclass(cls, host.Callback)]
        bases: Any = (cls, *theirs)
        return object.__new__(_subclass_of(bases) if theirs else cls)

    def __init__(
        self,
        callbacks: Any = (),
        run: Run | None = None,
        require: type | None = None,
        *,
        hooks: type | None = None,
    ) -> None:
        if isinstance(callbacks, Mapping):
            entries: Any = {key: without_deprecated(each, key) for key, each in callbacks.items()}
        else:
            entries = [without_deprecated(each, key) for key, each in enumerate(callbacks)]
        built = build_callbacks(entries)
        if isinstance(entries, Mapping):  # The group must know which are switched off.
            built = {str(key): None for key in entries} | built
        Bridge.__init__(self, built, run, require, hooks=hooks)
        self._warn_of("on_epoch_start", "on_epoch_end")

    @property
    def trainer(self) -> Any:
        return self._trainer

    @trainer.setter
    def trainer(self, trainer: Any) -> None:
        """Cosmos's group sets this. It fires nothing after an error, so `train` is wrapped."""
        self._trainer = trainer
        if hasattr(trainer, "train"):
            wrap(undo := ExitStack(), trainer, "train", functools.partial(self._train, undo))
        else:
            self._warn_of("on_error")

    def _train(self, undo: ExitStack, train: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with undo:
            self._open()
            try:
                return train(*args, **kwargs)
            except BaseException as error:
                with ExitStack() as ending:  # Its save on pre-emption is followed by sys.exit.
                    ending.callback(self._end, error)
                    self._report_saves()
                raise

    def _open(self) -> ExitStack:
        if self._session is not None:
            return self._session
        if (settings := getattr(self.config, "trainer", None)) is not None:
            names = ("max_iter", "max_val_iter", "grad_accum_iter")
            found = {name: getattr(settings, name) for name in names if hasattr(settings, name)}
            self._group.run.loop.validates = getattr(settings, "run_validation", None)
            self._configure(getattr(settings, "logging_iter", None), self.config, **found)
        self._successes.clear()
        return self._begin()

    def on_optimizer_init_start(self) -> None:
        self._open()
        self._group.on_optimizer_init_start()

    def on_optimizer_init_end(self) -> None:
        self._group.on_optimizer_init_end()

    def on_train_start(self, model: Any, iteration: int = 0) -> None:
        self._open()
        self._model = module_utils.unwrap(model)
        validates = getattr(getattr(self.config, "trainer", None), "run_validation", True)
        setting = _own_ema_setting(self._model) if validates else None
        self._group.run.loop.trainers_average = setting and f"Cosmos's own EMA (model.{setting})"
        if not self._layout.embeds_state:
            self._state_folder = self._layout.writable_state_folder(self._group.run)
        self._start_training(iteration)
        self._serve_requests(iteration)

    def on_before_dataloading(self, iteration: int = 0) -> None:
        # Cosmos fetches one more batch after its last step.
        last = getattr(getattr(self.config, "trainer", None), "max_iter", None)
        if last is None or iteration < last:
            self._open_section = "dataloading"
            self._group.on_before_dataloading(iteration)

    def on_after_dataloading(self, iteration: int = 0) -> None:
        self._close_section("dataloading", iteration)

    def on_training_step_start(self, model: Any, data: Any, iteration: int = 0) -> None:
        self._group.on_training_step_start(self._model, data, iteration)

    def on_training_step_batch_start(self, model: Any, data: Any, iteration: int = 0) -> None:
        self._group.on_training_step_batch_start(self._model, data, iteration)

    def on_before_forward(self, iteration: int = 0) -> None:
        self._group.on_before_forward(iteration)

    def on_after_forward(self, iteration: int = 0) -> None:
        self._group.on_after_forward(iteration)

    def on_before_backward(self, model: Any, loss: Any, iteration: int = 0) -> None:
        self._before_backward(loss, iteration)

    def on_after_backward(self, model: Any, iteration: int = 0) -> None:
        self._group.on_after_backward(self._model, iteration)

    def on_before_optimizer_step(
        self, model: Any, optimizer: Any, scheduler: Any, grad_scaler: Any, iteration: int = 0
    ) -> None:
        if not self._last_step and "GradClip" in self._cosmos_callback_classes():
            refuse_spikes_behind("Cosmos's GradClip", optimizer, "Remove that callback")
        self._last_step = optimizer, scheduler, grad_scaler
        self._before_step(optimizer, scheduler, grad_scaler, iteration)

    def on_before_zero_grad(
        self, model: Any, optimizer: Any, scheduler: Any, iteration: int = 0
    ) -> None:
        self._stepped = True
        self._after_step(iteration)

    def on_training_step_batch_end(
        self, model: Any, data_batch: Any, output_batch: Any, loss: Any, iteration: int = 0
    ) -> None:
        self._group.on_training_step_batch_end(
            self._model, data_batch, output_batch, loss, iteration
        )
        if self._stepped:
            self._step_end = data_batch, output_batch, loss, iteration + 1

    def on_training_step_end(
        self, model: Any, data_batch: Any, output_batch: Any, loss: Any, iteration: int = 0
    ) -> None:
        if self._stepped:
            self._step_end = data_batch, output_batch, loss, iteration
        self._finish_step()
        self._report_saves()
        self._serve_requests(iteration)

    def _finish_step(self) -> None:
        arguments, self._step_end, self._stepped = self._step_end, None, False
        if arguments is not None:
            self._group.on_training_step_end(self._model, *arguments)

    def on_validation_start(self, model: Any, dataloader_val: Any, iteration: int = 0) -> None:
        self._model = module_utils.unwrap(model)
        self._group.on_validation_start(self._model, dataloader_val, iteration)

    def on_validation_step_start(self, model: Any, data: Any, iteration: int = 0) -> None:
        self._group.on_validation_step_start(self._model, data, iteration)

    def on_validation_step_end(
        self, model: Any, data_batch: Any, output_batch: Any, loss: Any, iteration: int = 0
    ) -> None:
        self._group.on_validation_step_end(self._model, data_batch, output_batch, loss, iteration)

    def on_validation_end(self, model: Any, iteration: int = 0) -> None:
        self._group.on_validation_end(self._model, iteration)
        self._serve_requests(iteration)

    def on_save_checkpoint_start(self, model: Any, iteration: int = 0) -> None:
        # The state is gathered here, as Cosmos may fire on_save_checkpoint on rank 0 alone.
        self._finish_step()  # It saves before it ends the step.
        self._start_save(iteration)
        layout, run = self._layout, self._group.run
        if path := layout.path_of(iteration):
            self._saves.reusable_as(path)
        state = self._gather_state()
        if layout.embeds_state:
            self._state = _storage.embeddable(state, run)
        else:
            folder = self._state_folder or layout.writable_state_folder(run)
            _storage.write_folder(state, folder, self._model, run, iteration)

    def on_save_checkpoint(self, model: Any, state_dict: dict[str, Any]) -> None:
        if self._state is not None:
            state_dict[_KEY] = self._state

    def on_save_checkpoint_end(self, model: Any, iteration: int = 0) -> None:
        self._state = None
        self._group.on_save_checkpoint_end(self._model, iteration)

    def on_save_checkpoint_success(self, iteration: int = 0, elapsed_time: float = 0) -> None:
        self._successes[iteration] += 1
        if self._successes[iteration] >= self._layout.successes_per_save:
            del self._successes[iteration]
            self._saves.finished(iteration, self._layout.path_of(iteration))

    def on_load_checkpoint_start(self, model: Any) -> None:
        self._state = None  # Cosmos fires this even when there is nothing to load.

    def on_load_checkpoint(self, model: Any, state_dict: dict[str, Any]) -> None:
        self._state = state_dict.get(_KEY)

    def on_load_checkpoint_end(
        self, model: Any, iteration: int = 0, checkpoint_path: str | None = None
    ) -> None:
        state, self._state, self._model = self._state, None, module_utils.unwrap(model)
        if not iteration and checkpoint_path:  # Only the weights were loaded.
            self._load_averages(None)
        if iteration:
            if state is not None:
                embedded.verify(state, checkpoint_path)
            if not self._layout.embeds_state:
                for folder in self._layout.state_folders_of(checkpoint_path):
                    state = _storage.read_folder(folder, self._model, self._group.run, iteration)
                    if state is not None:
                        break
            self._restore(state, iteration, checkpoint_path)

    def on_train_end(self, model: Any, iteration: int = 0) -> None:
        self._report_saves()
        self._group.on_train_end(self._model, iteration)

    def on_app_end(self) -> None:
        self._report_saves()
        self._end()

    def _cosmos_callback_classes(self) -> set[str]:
        group = getattr(self._trainer, "callbacks", None)
        return {type(each).__name__ for each in getattr(group, "_callbacks", ())}

    @property
    def _layout(self) -> Layout:
        return Layout(self.config, getattr(self._trainer, "checkpointer", None))

    @functools.cached_property
    def _successes(self) -> Counter[int]:
        """For each unfinished save, how many of its files Cosmos has reported."""
        return Counter()

    def _stop(self, iteration: int, requests: Requests) -> None:
        settings = self.config.trainer  # Its loop reads max_iter before each step.
        self._open().callback(_set_in_frozen_config, settings, "max_iter", settings.max_iter)
        _set_in_frozen_config(settings, "max_iter", iteration)
        if self._group.run.loop.out_of_time and getattr(settings, "run_validation", False):
            self._open().callback(_set_in_frozen_config, settings, "run_validation", True)
            _set_in_frozen_config(settings, "run_validation", False)

    def _serve_save(self, iteration: int, requests: Requests) -> None:
        if not self._last_step:  # Only a step shows us the optimizer.
            return
        if path := self._layout.path_of(iteration):
            # Already, as a save that came before this validation may be reported much later.
            self._saves.pins.saved(iteration, path)
        if self._saves.due and not requests.stop:  # A stop brings a save of its own.
            self._trainer.checkpointer.save(self._model, *self._last_step, iteration=iteration)


def _own_ema_setting(model: Any) -> str | None:
    """The setting that has switched Cosmos's own EMA on, if one has."""
    for setting in ("config.ema.enabled", "config.pipe_config.ema.enabled"):
        with suppress(AttributeError):
            if attrgetter(setting)(model):
                return setting
    return None


def _set_in_frozen_config(settings: Any, name: str, value: object) -> None:
    """Sets a value in Cosmos's config, although that config is frozen."""
    omegaconf = sys.modules.get("omegaconf")
    if omegaconf and omegaconf.OmegaConf.is_config(settings):
        with omegaconf.read_write(settings):
            settings[name] = value
    else:
        object.__setattr__(settings, name, value)
