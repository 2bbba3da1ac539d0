"""What the Trainer and the built-in callbacks add to a bare loop's step, and to start-up."""

import contextlib
import io
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

from bench.report import Options
from corehooks import Trainer
from corehooks.callbacks import IterationLoggerCallback, JSONLLoggerCallback, ProgressBarCallback
from corehooks.cli._bench.cases import Row
from corehooks.cli._bench.measure import print_table, race

STEPS = 1000


def run(options: Options) -> list[Row]:
    # The smallest step there is, so that its own noise does not hide what is added.
    model = torch.nn.Linear(1, 1, bias=False, device=options.device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    data = [torch.ones(1, device=options.device)] * STEPS

    def bare() -> None:
        for batch in data:
            model(batch).backward()
            optimizer.step()
            optimizer.zero_grad()

    def with_trainer(make: Callable[[], list[object]]) -> Callable[[], None]:
        def fit() -> None:
            # One logging step, at the end.
            trainer = Trainer(make(), max_iter=STEPS, logging_iter=STEPS)
            trainer.fit(model, optimizer, data, step=lambda model, batch: model(batch))

        return fit

    def with_checkpoints() -> None:
        # A new folder, or it would resume. The save of the last step is in the time.
        with tempfile.TemporaryDirectory() as folder:
            trainer = Trainer(max_iter=STEPS, logging_iter=STEPS, checkpoint_dir=folder)
            trainer.fit(model, optimizer, data, step=lambda model, batch: model(batch))

    def own_loop() -> None:
        with Trainer(max_iter=STEPS, logging_iter=STEPS).loop(model, optimizer, data) as loop:
            for batch in loop:
                loop.step(model(batch))

    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        path = Path(folder, "metrics.jsonl")
        contenders = {
            "bare loop": bare,
            "Trainer.loop": own_loop,
            "Trainer.fit": with_trainer(list),
            "Trainer.fit, checkpoint_dir": with_checkpoints,
            "Trainer.fit, progress bar and both loggers": with_trainer(
                lambda: [
                    ProgressBarCallback(),
                    IterationLoggerCallback(),
                    JSONLLoggerCallback(path),
                ]
            ),
        }
        for name, function in contenders.items():
            model.weight.data.fill_(1)
            function()
            if abs(model.weight.item()) > 1e-4:
                raise SystemExit(f"{name} did not take {STEPS} steps")
        times = race(contenders, 5 if options.quick else 41, options.device)
    title, rows, bare_seconds = "One training step", [], times["bare loop"].seconds / STEPS
    for name, time in times.items():
        seconds = time.seconds / STEPS
        rows.append({"case": title, "contender": name, **time._asdict(), "seconds": seconds})
        rows[-1]["added_seconds"] = seconds - bare_seconds
    print_table(
        title,
        ["Contender", "µs", "Spread", "µs more than the bare loop"],
        [
            [
                r["contender"],
                f"{r['seconds'] * 1e6:.1f}",
                f"{r['spread']:.0%}",
                f"{r['added_seconds'] * 1e6:.1f}",
            ]
            for r in rows
        ],
    )
    return rows + import_seconds()


def import_seconds() -> list[Row]:
    """After `import torch`, in new processes, with bytecode cached as it is after an install."""
    statements = ["import corehooks", "from corehooks import *; import corehooks.callbacks"]
    # torch leaves a full garbage collection due, which would be charged to whatever comes next.
    program = "import gc, time, torch; gc.collect(); start = time.perf_counter()\n{}\n"
    program += "print(time.perf_counter() - start)"
    title, rows = "Importing, after torch", []
    with tempfile.TemporaryDirectory() as cache:
        env = {**os.environ, "PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}
        for statement in statements:
            command = [sys.executable, "-c", program.format(statement)]
            _, *warm = (float(subprocess.check_output(command, env=env)) for _ in range(6))
            rows.append({"case": title, "contender": statement, "seconds": statistics.median(warm)})
    lines = [[f"`{row['contender']}`", f"{row['seconds'] * 1e3:.1f}"] for row in rows]
    print_table(title, ["Statement", "ms"], lines)
    return rows
