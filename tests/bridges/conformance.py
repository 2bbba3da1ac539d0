"""The promise that every bridge makes, as tests that each host's file inherits."""

import copy
import json
import re
import warnings
from functools import partial
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import corehooks
from corehooks import FunctionCallback, FusedAdamW, PowerDecay, callbacks, read_weights
from corehooks.core._contract import HOOKS
from corehooks.testing import Recorder
from tests.helpers import ROOT, assert_same, cloned, python
from tests.pages import run_page
from tests.surface import assert_surface_is_as_recorded

STEPS, SAVE_EVERY, DECAY = 7, 3, PowerDecay(0.2)

MICRO = (
    "(before_dataloading (epoch_end epoch_start )?after_dataloading )*training_step_start "
    "training_step_batch_start before_forward after_forward before_backward after_backward "
)
STEP = (
    f"({MICRO}training_step_batch_end )*{MICRO}check_step before_optimizer_step "
    "before_zero_grad training_step_batch_end training_step_end "
)
VALIDATION = "validation_start (validation_step_start validation_step_end )+validation_end "
SAVE = "save_checkpoint_start save_checkpoint save_checkpoint_end "
RUN = (
    "attach (optimizer_init_start optimizer_init_end )?"
    "(load_checkpoint_start load_checkpoint load_checkpoint_end )?train_start "
    f"({STEP}|{VALIDATION}|{SAVE}|epoch_start |epoch_end )+train_end app_end "
)


def documented_as_missing(host):
    rows = [
        line.split("|")[1:-1] for line in (ROOT / "docs/hosts/README.md").read_text().splitlines()
    ]
    header, _, *body = [[cell.strip() for cell in row] for row in rows if len(row) == 5]
    cells = {
        hook: row[header.index(host)] for row in body for hook in re.findall(r"`(on_\w+)`", row[0])
    }
    assert set(cells) == set(HOOKS)
    return {hook for hook, cell in cells.items() if cell == "no"}


class Watcher:
    """Keeps the weights of each step and validation, and some state of its own."""

    def __init__(self):
        self.after, self.validated, self.steps, self.loaded = {}, {}, 0, None

    def on_training_step_end(self, model, data_batch, output_batch, loss, iteration):
        self.after[iteration] = cloned(model.state_dict())
        self.steps += 1

    def on_validation_step_start(self, model, data, iteration):
        self.validated[iteration] = cloned(model.state_dict())

    def on_save_checkpoint(self, model, state_dict):
        state_dict["mine"] = torch.tensor(self.steps)

    def on_load_checkpoint(self, model, state_dict):
        self.loaded = state_dict["mine"].item()

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


def score_in_a_fresh_process(exported, count):
    program = f"""
from safetensors.torch import load_file
from tests.helpers import batches, mse, nn, small_model
model = nn.ModuleDict({{"net": small_model()}})
model.load_state_dict(load_file({str(exported)!r}))
print(sum(mse(model.net, batch).item() for batch in batches({count})) / {count})
"""
    return float(python("-c", program).stdout)


TORCH_ADAMW, FUSED_ADAMW = (partial(kind, lr=0.01) for kind in (torch.optim.AdamW, FusedAdamW))


def muon_with(adamw, parameters, **options):
    matrices, others = (
        [p for p in parameters if (p.ndim == 2) == is_2d] for is_2d in (True, False)
    )
    return corehooks.CombinedOptimizer(
        [torch.optim.Muon(matrices, lr=0.01), adamw(others)], **options
    )


def logged(recorder, name):
    rows = (call["metrics"] for call in recorder.arguments_of("on_log_metrics"))
    return {row["iteration"]: row[name] for row in rows if name in row}


def files_in(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder): path.read_bytes() for path in files}


def failing_at(step):
    """The error comes from inside the host's own forward pass."""

    def install(model, run):
        def fail(module, arguments):
            if run.iteration == step and torch.is_grad_enabled():
                raise ZeroDivisionError

        next(
            m for m in model.modules() if isinstance(m, torch.nn.Linear)
        ).register_forward_pre_hook(fail)

    return FunctionCallback(on_train_start=install)


@pytest.mark.filterwarnings("ignore:.* cannot fire")
class Conformance:
    """A host trains for STEPS with accumulation, over epochs that the window does not divide.

    It validates now and then, saves every SAVE_EVERY steps, and resumes by itself.
    """

    module: str
    host: str
    page: str
    micro_batches: list[int]  # In each step.

    def launch(self, folder, members, optimizer=None):
        """Returns the model. `optimizer` makes one from a list of parameters."""
        raise NotImplementedError

    def true_loss(self, model, batch):
        raise NotImplementedError

    saves_the_average = False
    """Whether the host's own file of weights holds it."""

    def saved_weights(self, folder, model):
        """By iteration, as the host itself stored them."""
        raise NotImplementedError

    def checkpoint(self, folder, iteration):
        """What a user would export."""
        raise NotImplementedError

    def test_order_iterations_and_the_undivided_loss(self, tmp_path):
        losses = []

        def measure(model, data):
            with torch.no_grad():
                losses.append(self.true_loss(model, data).item())

        recorder = Recorder()
        model = self.launch(
            tmp_path, [recorder, FunctionCallback(on_training_step_batch_start=measure)]
        )
        calls = [c for c in recorder.calls if "metrics" not in c.hook and "success" not in c.hook]
        assert re.fullmatch(RUN, "".join(f"{call.hook[3:]} " for call in calls)), recorder.hooks
        done = 0
        for hook, arguments in calls:
            done += hook == "on_training_step_end"
            assert arguments.get("iteration", done) == done, hook
            assert arguments.get("model", model) is model, hook
        assert done == STEPS
        windows = [call["iteration"] for call in recorder.arguments_of("on_after_backward")]
        assert [windows.count(step) for step in range(STEPS)] == self.micro_batches
        for hook in ("on_before_backward", "on_training_step_batch_end"):
            assert [call["loss"].item() for call in recorder.arguments_of(hook)] == pytest.approx(
                losses, rel=1e-5
            )
        epochs = [
            [c["epoch"] for c in recorder.arguments_of(f"on_epoch_{end}")]
            for end in ("start", "end")
        ]
        assert epochs[0] == epochs[1] == list(range(len(epochs[0])))
        run = recorder.calls[0].arguments["run"]
        assert (run.max_iter, run.iteration) == (STEPS, STEPS)

    def test_the_average_equals_a_float64_replay_and_ends_in_the_model(self, tmp_path):
        watcher, ema = Watcher(), callbacks.EMACallback(DECAY)
        model = self.launch(tmp_path, [watcher, ema])
        replay, replays, validations = {}, {}, 0
        for t in range(1, STEPS + 1):
            for name, weight in watcher.after[t].items():
                replay[name] = DECAY(t) * replay.get(name, 0) + (1 - DECAY(t)) * weight.double()
            replays[t] = dict(replay)
            if t in watcher.validated:
                validations += 1
                torch.testing.assert_close(
                    watcher.validated[t], replay, check_dtype=False, rtol=1e-6, atol=1e-7
                )
        assert validations >= 2
        average = dict(ema.ema.model_state_dict())
        torch.testing.assert_close(average, replay, check_dtype=False, rtol=1e-6, atol=1e-7)
        assert_same(cloned(model.state_dict()), average)
        saved = self.saved_weights(tmp_path, model)
        assert {3, 6} <= set(saved)
        for iteration in set(saved) - {0}:
            if self.saves_the_average:
                torch.testing.assert_close(
                    saved[iteration], replays[iteration], check_dtype=False, rtol=1e-6, atol=1e-7
                )
            else:
                assert_same(saved[iteration], watcher.after[iteration])

    def test_an_error_then_a_resume_equals_an_unbroken_run_and_the_table_is_true(self, tmp_path):
        def members():
            return {
                "watcher": Watcher(),
                "ema": callbacks.EMACallback(DECAY, 2),
                "recorder": Recorder(),
            }

        unbroken, broken, resumed = members(), members(), members()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            expected = self.launch(tmp_path / "a", unbroken).state_dict()
        with pytest.raises(ZeroDivisionError):
            self.launch(tmp_path / "b", {**broken, "failing": failing_at(4)})
        assert broken["recorder"].hooks[-2:] == ["on_error", "on_app_end"]
        assert broken["recorder"].calls[-2].arguments["iteration"] == 4
        assert_same(self.launch(tmp_path / "b", resumed).state_dict(), expected)
        assert_same(resumed["ema"].state_dict(), copy.deepcopy(unbroken["ema"].state_dict()))
        assert (resumed["watcher"].loaded, resumed["watcher"].steps) == (3, STEPS)
        assert resumed["recorder"].arguments_of("on_train_start")[0]["iteration"] == 3

        missing = documented_as_missing(self.host)
        assert {*broken["recorder"].hooks, *resumed["recorder"].hooks} == (
            set(HOOKS) - missing - {"on_log_media"}  # Nothing here records any.
        )
        warned = re.findall(
            r"cannot fire (\w+), which callback '(\w+)'",
            str([str(w.message) for w in caught]).replace("\\'", "'"),
        )
        assert sorted(warned) == sorted((hook, "recorder") for hook in missing)

    def test_requests_are_honoured(self, tmp_path):
        def ask(run, iteration):
            if iteration == 1:
                run.request_checkpoint()
            if iteration == 4:
                run.request_stop()

        recorder = Recorder()
        self.launch(tmp_path, [FunctionCallback(on_training_step_end=ask), recorder])
        saves = recorder.arguments_of("on_save_checkpoint_success")
        assert {1, 3} <= {call["iteration"] for call in saves}
        assert all(call["elapsed_time"] > 0 for call in saves)
        assert recorder.arguments_of("on_train_end")[0]["iteration"] == 4

    def test_the_built_ins(self, tmp_path, capsys):
        members = [
            callbacks.EMASnapshotCallback(tmp_path / "snapshots", 2),
            callbacks.EarlyStoppingCallback("val/loss", 99),
            callbacks.GradClipCallback(1.0),
            callbacks.IterationLoggerCallback(),
            callbacks.JSONLLoggerCallback(tmp_path / "m.jsonl"),
            callbacks.LowPrecisionCallback(),
            callbacks.NVTXCallback(),
            callbacks.ProgressBarCallback(),
            callbacks.GarbageCollectorCallback(2),
            callbacks.NormMonitorCallback(),
            callbacks.SpeedMonitorCallback(),
            callbacks.TensorBoardCallback(tmp_path / "board"),
        ]
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".* cannot fire")
            self.launch(tmp_path / "run", members)
        rows = [json.loads(line) for line in (tmp_path / "m.jsonl").read_text().splitlines()]
        names = {"train/loss", "val/loss", "optim/lr", "optim/grad_norm", "timer/forward"}
        names |= {"speed/samples_per_second", "timer/callbacks/NormMonitorCallback"}
        logged = {name for row in rows for name in row}
        assert names <= logged
        assert {"weight_norm", "grad_norm"} <= {name.partition("/")[0] for name in logged}
        assert (
            EventAccumulator(str(tmp_path / "board")).Reload().Scalars("train/loss")[-1].step
            == STEPS
        )
        assert max(row["iteration"] for row in rows if "train/loss" in row) == STEPS
        assert len(list((tmp_path / "snapshots").glob("snapshot-*"))) == 4
        assert f"{STEPS}/{STEPS}" in capsys.readouterr().err

    def test_the_average_starts_from_weights_that_are_loaded_when_training_starts(self, tmp_path):
        @torch.no_grad()
        def load(model):
            for parameter in model.parameters():
                parameter.fill_(0.25)

        ema = callbacks.EMACallback(1.0)
        self.launch(tmp_path, [ema, FunctionCallback(on_train_start=load, priority=-9999)])
        assert all((weight == 0.25).all() for weight in ema.ema.model_state_dict().values())

    def test_the_raw_weights_can_stay_and_an_export_gives_either(self, tmp_path):
        watcher, ema = Watcher(), callbacks.EMACallback(DECAY, apply_at_end=False)
        model = self.launch(tmp_path, [watcher, ema])
        assert_same(cloned(model.state_dict()), watcher.after[STEPS])
        for iteration, weights in self.saved_weights(tmp_path, model).items():
            if iteration:
                assert_same(weights, watcher.after[iteration])
        path = self.checkpoint(tmp_path, 6)
        assert_same(read_weights(path), watcher.after[6])
        assert_same(read_weights(path, ema=0), watcher.validated[6])

    def test_the_best_checkpoint_is_kept_and_has_the_weights_that_were_scored(self, tmp_path):
        def score(run, iteration):
            scored.append(iteration)
            run.record("mine", [3, 1, 2, 2][len(scored) - 1], reduce="last")

        scored, watcher, best = [], Watcher(), callbacks.BestCheckpointCallback("mine", mode="min")
        scoring = FunctionCallback(on_validation_start=score)
        self.launch(tmp_path, [watcher, callbacks.EMACallback(DECAY), scoring, best])
        assert (best.best, best.iteration) == (1, scored[1])
        assert_same(read_weights(best.path, ema=0), watcher.validated[scored[1]])

    def test_a_resume_from_the_best_step_knows_that_it_is_the_best(self, tmp_path):
        def members():
            def score(run, iteration):
                run.record("mine", 1 if iteration == 6 else 3, reduce="last")

            scoring = FunctionCallback(on_validation_start=score)
            return [scoring, callbacks.BestCheckpointCallback("mine", mode="min")]

        with pytest.raises(ZeroDivisionError):
            self.launch(tmp_path, [*(first := members()), failing_at(6)])
        self.launch(tmp_path, resumed := members())
        assert (resumed[1].best, resumed[1].iteration) == (1, 6)
        assert resumed[1].path == first[1].path or first[1].path is None  # Its save came late.
        assert_same(read_weights(resumed[1].path), read_weights(self.checkpoint(tmp_path, 6)))

    def test_fused_adamw_trains_as_torchs_and_resumes_from_either(self, tmp_path):
        def finish(name, first, second):
            """Each clips, and the second goes on from the first one's third step."""
            clips = {TORCH_ADAMW: [callbacks.GradClipCallback(0.5)]}
            made = {FUSED_ADAMW: partial(FUSED_ADAMW, max_grad_norm=0.5), TORCH_ADAMW: TORCH_ADAMW}
            if first is not None:
                members = [*clips.get(first, ()), callbacks.EMACallback(DECAY), failing_at(4)]
                with pytest.raises(ZeroDivisionError):
                    self.launch(tmp_path / name, members, made[first])
            ema, recorder = callbacks.EMACallback(DECAY), Recorder("on_log_metrics")
            model = self.launch(
                tmp_path / name, [*clips.get(second, ()), ema, recorder], made[second]
            )
            norm = logged(recorder, "optim/grad_norm")[6]
            return [dict(model.state_dict()), dict(ema.ema.model_state_dict()), norm]

        theirs, ours = finish("a", None, TORCH_ADAMW), finish("b", None, FUSED_ADAMW)
        torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-5)
        assert_same(finish("c", FUSED_ADAMW, FUSED_ADAMW), ours)
        switched = finish("d", TORCH_ADAMW, FUSED_ADAMW)
        torch.testing.assert_close(switched, theirs, rtol=1e-5, atol=1e-5)

    def test_a_combined_optimizer_is_scheduled_averaged_once_a_step_and_resumes(self, tmp_path):
        combined = partial(muon_with, FUSED_ADAMW, max_grad_norm=0.5)
        watcher, ema, resumed = Watcher(), *(callbacks.EMACallback(0.5) for _ in "ab")
        model = self.launch(tmp_path / "a", [watcher, ema], combined)
        assert ema.ema.num_updates == STEPS
        for name, average in ema.ema.model_state_dict().items():
            assert not torch.equal(watcher.after[STEPS][name], watcher.after[STEPS - 1][name])
            expected = (watcher.validated[6][name] + watcher.after[STEPS][name]) / 2
            torch.testing.assert_close(average, expected)
        with pytest.raises(ZeroDivisionError):
            self.launch(tmp_path / "b", [callbacks.EMACallback(0.5), failing_at(4)], combined)
        assert_same(
            self.launch(tmp_path / "b", [resumed], combined).state_dict(), model.state_dict()
        )
        assert_same(resumed.state_dict(), ema.state_dict())

    @pytest.mark.parametrize("optimizer", [TORCH_ADAMW, FUSED_ADAMW], ids=["torch's", "ours"])
    def test_a_callback_skips_a_step(self, tmp_path, optimizer):
        def check(step, iteration):
            means.append(step.loss.item())
            step.skip(torch.tensor(iteration == 2))

        means, watcher, ema = [], Watcher(), callbacks.EMACallback(DECAY)
        recorder = Recorder("on_before_backward", "on_log_metrics")
        self.launch(
            tmp_path, [FunctionCallback(on_check_step=check), watcher, ema, recorder], optimizer
        )
        assert_same(watcher.after[3], watcher.after[2])
        assert not any(map(torch.equal, watcher.after[4].values(), watcher.after[3].values()))
        assert ema.ema.num_updates == STEPS - 1
        assert max(logged(recorder, "optim/skipped_steps").values()) == 1
        losses = torch.stack([c["loss"] for c in recorder.arguments_of("on_before_backward")])
        assert means == pytest.approx(
            [part.mean().item() for part in losses.split(self.micro_batches)]
        )

    def test_samples_reach_the_loggers_and_the_clock_saves_and_stops(self, tmp_path, monkeypatch):
        def sample(model):
            seen.append(cloned(model.state_dict()))
            return {"image": torch.rand(1, 3, 2, 2), "text": "a_b"}

        def tick(iteration):
            now[0] = 10.0 * iteration

        now, seen, watcher, ema = [0.0], [], Watcher(), callbacks.EMACallback(DECAY)
        monkeypatch.setattr("corehooks.callbacks.clock.monotonic", lambda: now[0])
        members = [
            *(watcher, ema, FunctionCallback(on_training_step_end=tick)),
            callbacks.SamplingCallback(sample, 5),
            callbacks.ClockCallback(save_every=15, stop_after=55),
            callbacks.TensorBoardCallback(tmp_path / "board"),
            FunctionCallback(on_train_start=lambda run: run.record_media("mine", "hello")),
            recorder := Recorder("on_log_media", "on_save_checkpoint_success", "on_train_end"),
        ]
        self.launch(tmp_path / "run", members)
        assert recorder.arguments_of("on_train_end")[0]["iteration"] == 5
        saves = {call["iteration"] for call in recorder.arguments_of("on_save_checkpoint_success")}
        assert saves - {0} == {2, 3, 5}
        assert_same(seen, [watcher.after[5], dict(ema.ema.model_state_dict())])
        mine, samples = (call["media"] for call in recorder.arguments_of("on_log_media"))
        assert (mine, samples["samples/ema/text"]) == ({"mine": "hello"}, "a_b")
        board = EventAccumulator(str(tmp_path / "board")).Reload()
        assert {each.step for tag in board.Tags()["images"] for each in board.Images(tag)} == {5}

    def test_no_validation_starts_once_the_time_is_up(self, tmp_path):
        def validated(folder, *members):
            self.launch(tmp_path / folder, [*members, recorder := Recorder("on_validation_start")])
            return [call["iteration"] for call in recorder.arguments_of("on_validation_start")]

        due = next(filter(None, validated("unbroken")))
        stop = FunctionCallback(
            on_training_step_end=lambda run, iteration: (
                iteration == due and run.request_stop("late", out_of_time=True)
            )
        )
        assert not any(validated("stopped", stop))

    def test_public_names_and_signatures_stay(self):
        assert_surface_is_as_recorded(self.module)

    def test_the_page_runs(self, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        assert run_page(ROOT / "docs/hosts" / self.page)
