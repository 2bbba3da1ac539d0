"""Other libraries' EMAs with a constant decay, and DeepSpeed's Adam for the CPU."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor, nn

from corehooks.cli._bench import recipes
from corehooks.cli._bench.cases import Maker
from corehooks.cli._bench.models import give_gradients
from corehooks.cli._bench.recipes import DECAY, MAX_NORM, RATE, Recipe

Peer = tuple[Callable[[], object], list[Tensor]]
"""Its update, and its averages."""


def averaged_model(model: nn.Module, decay: float) -> Peer:
    from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

    ema = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(decay))
    ema.update_parameters(model)  # Its first update is a copy.
    return lambda: ema.update_parameters(model), list(ema.module.parameters())


def timm_class() -> type:
    import importlib.util
    from pathlib import Path

    # This one file, as the package imports torchvision, which the CPU build of torch cannot load.
    path = Path(find_spec("timm").origin).parent / "utils/model_ema.py"
    spec = importlib.util.spec_from_file_location("timm_model_ema", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module.ModelEmaV3


def timm(model: nn.Module, decay: float, dtype: torch.dtype | None = None) -> Peer:
    """By default it keeps the average of bf16 weights in bf16, and rounds that stochastically."""
    ema = timm_class()(model, decay, dtype=dtype)
    return lambda: ema.update(model), list(ema.module.parameters())


def diffusers(model: nn.Module, decay: float) -> Peer:
    from diffusers.training_utils import EMAModel

    ema = EMAModel(model.parameters(), decay, min_decay=decay, foreach=True)
    ema.step(model.parameters())
    return lambda: ema.step(model.parameters()), ema.shadow_params


def ema_pytorch(model: nn.Module, decay: float) -> Peer:
    from ema_pytorch import EMA

    options = {"min_value": decay, "update_every": 1, "update_after_step": 0, "use_foreach": True}
    ema = EMA(model, beta=decay, **options)
    for _ in range(2):
        ema.update()
    return ema.update, list(ema.ema_model.parameters())


def recipe_of(model: nn.Module, build: Callable[[nn.Module, float], Peer]) -> Recipe:
    update, averages = build(model, DECAY)
    recipes.double_weights(model)
    return Recipe(update, lambda: {"averages": averages})


def installed(dtype: torch.dtype) -> dict[str, Maker]:
    """For weights of that dtype. In bf16, the average of all but timm stands still."""
    found = {"timm": timm} if find_spec("timm") else {}
    if dtype == torch.float32:
        others = {"diffusers": diffusers, "ema_pytorch": ema_pytorch}
        found |= {"AveragedModel": averaged_model} | {
            n: f for n, f in others.items() if find_spec(n)
        }
    elif found:
        found["timm, fp32 average"] = partial(timm, dtype=torch.float32)
    return {name: partial(recipe_of, build=build) for name, build in found.items()}


def deepspeed_step(model: nn.Module) -> Recipe:
    """It compiles its kernel on first use, and cannot clip."""
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    parameters = give_gradients(model)
    masters = recipes.PlainMasters(parameters)
    optimizer = DeepSpeedCPUAdam(masters.stepped, RATE, weight_decay=0.01)
    average = recipes.PlainAverage(model, masters.stepped)

    def run() -> None:
        masters.upcast()
        nn.utils.clip_grad_norm_(masters.stepped, MAX_NORM, foreach=True)
        optimizer.step()
        masters.write_back()
        average.update()

    return Recipe(run, lambda: {"weights": parameters, **average.results()})
