"""What a hook call costs, beside direct calls, Cosmos's way, pluggy and Lightning."""

import logging
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

from bench.report import Options
from corehooks import CallbackGroup
from corehooks.cli._bench.cases import Row
from corehooks.cli._bench.measure import print_table, race

CALLBACKS = 10
_CALLS = 200


class Deaf:
    def on_app_end(self) -> None:
        pass


class DeafWithNoOp:
    """In Cosmos, every callback has every hook."""

    def on_after_backward(self, model: Any, iteration: int = 0) -> None:
        pass


class LookupGroup:
    """Cosmos's way: a new closure for each call, which asks each callback for the hook by name."""

    def __init__(self, members: list[Any]) -> None:
        self.members = members

    def __getattr__(self, hook: str) -> Callable[..., None]:
        def call_all(*args: Any, **kwargs: Any) -> None:
            for member in self.members:
                assert hasattr(member, hook)
                method = getattr(member, hook)
                assert callable(method)
                method(*args, **kwargs)

        return call_all


def repeated(statements: list[str], **names: Any) -> Callable[[], None]:
    """The statements many times over in a straight line, so that no loop is timed with them."""
    exec("def run():\n " + "\n ".join(statements * _CALLS), names)
    return names["run"]


def contenders(listening: int, seen: list[int] | None) -> dict[str, Callable[[], None]]:
    """With `seen`, listeners count their calls. Without, they are empty."""

    def empty(self: Any, model: Any, iteration: int) -> None:
        pass

    def counting(self: Any, model: Any, iteration: int) -> None:
        seen.append(iteration)

    listener = type("Listener", (), {"on_after_backward": empty if seen is None else counting})
    listeners, rest = [listener() for _ in range(listening)], range(CALLBACKS - listening)
    # Each is called as its own loop calls it.
    call = ["group.on_after_backward(None, iteration=7)"]
    named = {f"listener{index}": each for index, each in enumerate(listeners)}
    runs = {
        "corehooks": repeated(call, group=CallbackGroup(listeners + [Deaf() for _ in rest])),
        "direct calls": repeated([call[0].replace("group", name) for name in named], **named),
        "direct calls, by position": repeated(
            [f"{n}.on_after_backward(None, 7)" for n in named], **named
        ),
        "Cosmos's way": repeated(
            call, group=LookupGroup(listeners + [DeafWithNoOp() for _ in rest])
        ),
    }
    if find_spec("pluggy"):
        import pluggy

        manager = pluggy.PluginManager("bench")
        pluggy.HookimplMarker("bench")(listener.on_after_backward)
        for plugin in listeners + [Deaf() for _ in rest]:
            manager.register(plugin)
        runs["pluggy"] = repeated(
            ["hook.on_after_backward(model=None, iteration=7)"], hook=manager.hook
        )
    if find_spec("lightning"):
        runs["Lightning"] = lightning(listening, seen)
    return runs


def lightning(listening: int, seen: list[int] | None) -> Callable[[], None]:
    import lightning.pytorch as pl
    from lightning.pytorch.trainer.call import _call_callback_hooks

    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)

    class Listener(pl.Callback):
        def on_after_backward(self, trainer: Any, module: Any) -> None:
            if seen is not None:
                seen.append(7)

    callbacks = [Listener() if index < listening else pl.Callback() for index in range(CALLBACKS)]
    trainer = pl.Trainer(callbacks=callbacks, barebones=True, accelerator="cpu")
    trainer.strategy.connect(pl.LightningModule())
    return repeated(
        ["call(trainer, 'on_after_backward')"], call=_call_callback_hooks, trainer=trainer
    )


def run(options: Options) -> list[Row]:
    rows = []
    for listening in (2, CALLBACKS):
        title, seen = f"A hook call, {listening} of {CALLBACKS} callbacks listening", []
        for name, function in contenders(listening, seen).items():
            seen.clear()
            function()
            if seen != [7] * listening * _CALLS:
                raise SystemExit(f"{title}: {name} made {len(seen)} calls")
        times = race(contenders(listening, None), 7 if options.quick else 41)
        ours, lines = times["corehooks"].seconds, []
        for name, time in times.items():
            seconds, relative = time.seconds / _CALLS, time.seconds / ours
            rows.append(
                {
                    "case": title,
                    "contender": name,
                    **time._asdict(),
                    "seconds": seconds,
                    "relative": relative,
                }
            )
            lines.append([name, f"{seconds * 1e9:.0f}", f"{time.spread:.0%}", f"{relative:.2f}x"])
        print_table(title, ["Contender", "ns", "Spread", "Time / ours"], lines)
    return rows
