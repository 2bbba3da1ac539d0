"""The layout of a model without its values, and models with that layout to measure on."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn

from corehooks._torch import module_utils
from corehooks._torch.tensors import local
from corehooks.ema._entries import scan

Layout = dict[str, Tensor | None]
"""By name: a parameter or buffer on the meta device, or None for a module. Tied names share one."""

_PERIOD = 100_003  # A prime, so that no chunk of a kernel has the values of another.


def parameter(shape: Sequence[int], dtype: torch.dtype, trained: bool = True) -> Tensor:
    return nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"), trained)


def gpt2(layers: int = 12, width: int = 768) -> Layout:
    """The layout of GPT-2: by default with 124 million parameters, in bf16."""
    shapes: dict[str, tuple[int, ...]] = {"wte.weight": (50257, width), "wpe.weight": (1024, width)}
    linears = {"attn.in": (1, 3), "attn.out": (1, 1), "mlp.in": (1, 4), "mlp.out": (4, 1)}
    for layer in range(layers):
        for name, (inputs, outputs) in linears.items():
            shapes[f"h.{layer}.{name}.weight"] = inputs * width, outputs * width
            shapes[f"h.{layer}.{name}.bias"] = (outputs * width,)
    for norm in ("ln_f", *(f"h.{layer}.ln_{n}" for layer in range(layers) for n in (1, 2))):
        shapes[f"{norm}.weight"] = shapes[f"{norm}.bias"] = (width,)
    return {name: parameter(shape, torch.bfloat16) for name, shape in shapes.items()}


def layout_of(model: nn.Module) -> Layout:
    layout: Layout = {
        prefix[:-1]: None for prefix, _ in module_utils.named_modules(model) if prefix
    }
    for entry in scan(model):
        live = entry.tensor
        like = torch.empty_strided(live.shape, live.stride(), dtype=live.dtype, device="meta")
        tensor = like if entry.is_buffer else nn.Parameter(like, live.requires_grad)
        layout |= dict.fromkeys(entry.names, tensor)
    return layout


def shares(layout: Layout) -> Iterator[tuple[int, Layout]]:
    """Yields 2 and every second tensor, 3 and every third, and so on.

    They are counted in order of size. In the model's own, a stride could meet the same tensor of
    each layer, and so take nothing but norms.
    """
    named = {id(tensor): (name, tensor) for name, tensor in layout.items() if tensor is not None}
    ordered = sorted(named.values(), key=lambda pair: (not pair[1].requires_grad, -pair[1].nbytes))
    for stride in range(2, len(ordered) + 1):
        yield stride, dict(ordered[stride // 2 :: stride])


def cast(layout: Layout, dtype: torch.dtype) -> Layout:
    """The layout with the dtypes that `model.to(dtype)` would give."""
    new = {}
    for tensor in tensors_of(layout):
        like = tensor.to(dtype) if tensor.is_floating_point() else tensor
        is_parameter = isinstance(tensor, nn.Parameter)
        new[id(tensor)] = nn.Parameter(like, tensor.requires_grad) if is_parameter else like
    return {name: new.get(id(tensor)) for name, tensor in layout.items()}


def tensors_of(layout: Layout) -> list[Tensor]:
    """The model's tensors. A tied tensor comes once."""
    return list({id(each): each for each in layout.values() if each is not None}.values())


def trained(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor.requires_grad]


def build(layout: Layout, device: torch.device) -> nn.Module:
    """A model with that layout, whose weights lie between 1 and 2. Each call gives the same."""
    made = {id(t): _real(t, device, seed) for seed, t in enumerate(tensors_of(layout))}
    model = nn.Module()
    for name, tensor in layout.items():
        # The prefix keeps a name such as "training" off the attributes of nn.Module. A tensor's
        # own lets "weight" stand beside "weight.absmax", as it does in quantised files.
        *path, last = (f"_at_{part}" for part in name.split("."))
        module = functools.reduce(_child, path, model)
        if tensor is None:
            _child(module, last)
        elif isinstance(real := made[id(tensor)], nn.Parameter):
            module.register_parameter(f"tensor{last}", real)
        else:
            module.register_buffer(f"tensor{last}", real)
    return model


def give_gradients(model: nn.Module) -> list[Tensor]:
    """Gives each trained parameter a gradient between 1 and 2. Returns those parameters."""
    parameters = trained(model.parameters())
    for seed, each in enumerate(parameters):
        each.grad = filled(torch.empty_like(each, requires_grad=False), -1 - seed)
    return parameters


def filled(tensor: Tensor, seed: int) -> Tensor:
    """Fills a dense tensor with values between 1 and 2, far quicker than by drawing each."""
    start = seed * 7919 % _PERIOD
    values = _pattern(tensor.device)[start : start + _PERIOD]
    memory = flat(tensor)
    rows, rest = divmod(len(memory), _PERIOD)
    if rows:
        memory[: rows * _PERIOD].view(rows, _PERIOD).copy_(values.to(tensor.dtype))
    memory[rows * _PERIOD :].copy_(values[:rest])
    return tensor


def flat(tensor: Tensor) -> Tensor:
    """A dense tensor's elements in the order of its memory."""
    shard = local(tensor).detach()
    return shard.as_strided([shard.numel()], [1]).detach()


@functools.cache
def _pattern(device: torch.device) -> Tensor:
    values = torch.rand(_PERIOD, generator=torch.Generator().manual_seed(0), device="cpu")
    return (values + 1).repeat(2).to(device)


def _child(module: nn.Module, name: str) -> nn.Module:
    if not hasattr(module, name):
        module.add_module(name, nn.Module())
    return module.get_submodule(name)


def _real(like: Tensor, device: torch.device, seed: int) -> Tensor:
    if isinstance(like, nn.Parameter) and not like.requires_grad:
        # Nothing reads a frozen parameter, so one element serves for all of them.
        return nn.Parameter(like.new_zeros((), device=device).expand(like.shape), False)
    tensor = filled(torch.empty_like(like, device=device, requires_grad=False), seed)
    return nn.Parameter(tensor) if like.requires_grad else tensor
