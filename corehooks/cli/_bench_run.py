"""What `corehooks bench` does: finds the model's layout, runs the cases and reports them."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

from corehooks import ops
from corehooks._torch.dtypes import dtype_named
from corehooks.cli._bench import cases, files, measure, models
from corehooks.cli._bench.cases import COMPILED, Row
from corehooks.cli._bench.models import Layout
from corehooks.cli._errors import UsageError, reporting
from corehooks.cli._loading import load
from corehooks.core._checks import some_of

_ROUNDS = 7


def benchmark(arguments: argparse.Namespace, out: Path | None) -> int:
    device, name = _device(arguments.device), some_of(arguments.model, 1) or "GPT-2"
    with reporting(ValueError, TypeError, OSError):
        layout = _layout(arguments.model) if arguments.model else models.gpt2()
        if arguments.dtype is not None:
            dtype = dtype_named("--dtype", arguments.dtype, ("float32", "bfloat16", "float16"))
            layout = models.cast(layout, dtype)
        machine = measure.describe(device)
    _check_layout(name, layout)
    timed = _what_fits(name, layout, device, arguments.compile)
    if out is not None and out.is_dir():
        raise UsageError(f"--json needs a file's name, but {out} is a folder.")
    print(f"{name}: {_summary(layout)}\n{machine}", flush=True)
    if timed is not layout:
        share = cases.count_trained(timed) / cases.count_trained(layout)
        print(
            f"It is too large for the memory of {device}, so the times are of {share:.2%} of it, "
            f"spread evenly over its tensors in order of size: {_summary(timed)}",
            flush=True,
        )
    results = []
    for number, make in enumerate(cases.STANDARD, 1):
        case = make(timed, arguments.compile)
        print(f"[{number}/{len(cases.STANDARD)}] {case.title}", file=sys.stderr, flush=True)
        try:
            results.append(cases.measure(case, device, _ROUNDS))
        except cases.WrongResultError as error:
            print(f"{error} Report that, with what 'corehooks info' prints.", file=sys.stderr)
            return 1
        except torch.OutOfMemoryError as error:
            raise UsageError(f"{device} ran out of memory. Time fewer layers.") from error
    _print_results(results, arguments.compile)
    backend = ops.backend(device)
    caveat = ", so no kernel of ours has run" if backend == "reference" else ""
    print(f"\nEvery result agrees with plain torch. Backend: {backend}{caveat}")
    if out is not None:
        report = {
            "model": name,
            "trained_parameters": cases.count_trained(layout),
            "timed_parameters": cases.count_trained(timed),
            "timed_tensors": [name for name, tensor in timed.items() if tensor is not None],
            "machine": machine,
            "backend": backend,
            "results": [row for rows in results for row in rows],
        }
        out.write_text(json.dumps(report, indent=1), encoding="utf-8")
    return 0


def _device(text: str) -> torch.device:
    kind, _, index = text.partition(":")
    if kind not in ("cpu", "cuda") or not (index or "0").isdecimal():
        raise UsageError(f"--device must be cpu, cuda or cuda:N, not {text!r}.")
    if kind == "cpu":
        return measure.CPU
    if int(index or 0) >= (count := torch.cuda.device_count()):
        raise UsageError(
            f"there is no {text}: torch {torch.__version__} sees {count} GPUs. Leave out --device "
            "to measure the CPU."
        )
    torch.cuda.set_device(device := torch.device("cuda", int(index or 0)))
    return device


def _layout(targets: list[str]) -> Layout:
    paths = [Path(target).expanduser() for target in targets]
    if all(path.is_dir() or path.suffix.lower() in files.SUFFIXES for path in paths):
        return files.layout_of(paths)
    if len(targets) > 1 or ":" not in targets[0]:
        raise UsageError(
            "MODEL must be file.py:function, module:function, a folder of weights, a shard index, "
            f"or .safetensors, .pt or .bin files, not {' '.join(targets)}."
        )
    return _layout_from_code(targets[0])


def _layout_from_code(target: str) -> Layout:
    found = load(target)
    if isinstance(found, nn.Module):
        return models.layout_of(found)
    try:
        with torch.device("meta"):  # Takes no time and no memory, however large the model is.
            model = _built(target, found)
    except UsageError:  # It needs real values, as from_pretrained does, or else fails again.
        model = _built(target, found)
    return models.layout_of(model)


def _built(target: str, function: Callable[[], object]) -> nn.Module:
    try:
        model = function()
    except Exception as error:
        raise UsageError(f"calling {target} with no arguments failed with {error!r}.") from error
    if not isinstance(model, nn.Module):
        raise UsageError(f"{target} must return a torch.nn.Module, not a {type(model).__name__}.")
    return model


def _check_layout(name: str, layout: Layout) -> None:
    if not cases.count_trained(layout):
        raise UsageError(f"{name} has no parameter that is trained, so there is nothing to time.")
    if any(each.is_complex() for each in models.trained(models.tensors_of(layout))):
        raise UsageError(f"{name} has complex parameters, which torch's fused AdamW cannot step.")


def _what_fits(name: str, layout: Layout, device: torch.device, with_compile: bool) -> Layout:
    """The whole model, or else its largest share that leaves half of the free memory."""
    needed, free = cases.bytes_needed(layout, with_compile, device), measure.free_bytes(device)
    if needed <= free:
        return layout
    count = cases.count_trained(layout)
    for stride, share in models.shares(layout):
        # One that has missed all the large tensors would say nothing about the model.
        is_typical = cases.count_trained(share) * stride >= count / 10
        if is_typical and cases.bytes_needed(share, with_compile, device) <= free / 2:
            return share
    raise UsageError(
        f"{name} will not fit. Its {count:,} trained parameters need {needed / 1e9:,.1f} GB of "
        f"memory for our step beside torch's, and {device} has {free / 1e9:,.1f} GB free, which is "
        "too little even for a share of its large tensors. Time a narrower model."
    )


def _summary(layout: Layout) -> str:
    tensors = models.tensors_of(layout)
    trained = models.trained(tensors)
    parameters = [each for each in tensors if isinstance(each, nn.Parameter)]
    frozen = sum(each.numel() for each in parameters if not each.requires_grad)
    dtypes = " and ".join(sorted({str(each.dtype).removeprefix("torch.") for each in trained}))
    return (
        f"{cases.count_trained(layout):,} trained parameters in {len(trained)} tensors of "
        f"{dtypes}, {frozen:,} frozen ones, and {len(tensors) - len(parameters)} buffers"
    )


def _print_results(results: list[list[Row]], with_compile: bool) -> None:
    columns = ["Case", "Ours, ms (spread)", "torch, ms (spread)", "Ratio", "Of bandwidth"]
    columns += ["Bytes a parameter", "torch's best recipe", *[COMPILED] * with_compile]
    lines = []
    for ours, *others in results:
        plain = (row for row in others if row["contender"] != COMPILED)
        best = min(plain, key=lambda row: row["seconds"])
        lines.append(
            [
                ours["case"],
                *(f"{row['seconds'] * 1e3:.3f} ({row['spread']:.0%})" for row in (ours, best)),
                f"{best['relative']:.2f}x",
                f"{ours['share_of_bandwidth']:.0%}",
                "{:.1f}, torch {:.1f}".format(
                    *(r["peak_bytes_per_parameter"] for r in (ours, best))
                ),
                best["contender"],
                *(f"{row['relative']:.2f}x" for row in others if row["contender"] == COMPILED),
            ]
        )
    measure.print_table("A ratio is torch's time over ours: above 1, we are faster", columns, lines)
