import itertools
import json
import math
import re
import weakref
import zipfile

import pytest
import torch

from corehooks import FunctionCallback, PowerDecay, Trainer, reconstruct_ema
from corehooks._storage.local import LocalPath
from corehooks.callbacks import EMACallback, EMASnapshotCallback
from corehooks.cli import main
from corehooks.ema import _profiles, _snapshots
from tests.helpers import assert_same, batches, mse, sgd, small_model
from tests.train.programs import job

STORED = [PowerDecay(sigma).gamma for sigma in (0.05, 0.10)]


def profile(t, gamma, times):
    return torch.where(times <= t, (gamma + 1) * (times / t) ** gamma / t, 0)


def fit(*callbacks, model=None, step=mse, **settings):
    Trainer(callbacks, **{"max_iter": 40, **settings}).fit(
        model or small_model(), sgd, batches(), step=step, grad_scaler=torch.amp.GradScaler("cpu")
    )


def distance(first, second):
    return math.sqrt(sum((first[name] - second[name]).double().square().sum() for name in second))


@pytest.mark.parametrize("sigma", [0.075, 0.15])
def test_the_profiles_squared_error_falls_with_the_fourth_power_of_the_snapshots(sigma):
    # Integrated numerically, so that the closed form is under test too.
    times = (torch.arange(2**16, dtype=torch.float64) + 0.5) / 2**16
    gamma, errors = PowerDecay(sigma).gamma, []
    wanted = profile(1, gamma, times)
    for count in (16, 32, 64, 128):
        stored = [(k / count, each) for k in range(1, count + 1) for each in STORED]
        weights, claimed = _profiles.solve(stored, [(1, gamma)])
        built = sum(
            weight * profile(*each, times) for weight, each in zip(weights, stored, strict=True)
        )
        errors.append(((built - wanted).square().sum() / wanted.square().sum()).item())
        assert weights.sum().item() == pytest.approx(1)
        assert claimed.item() == pytest.approx(errors[-1], rel=0.01)
    slopes = [math.log2(fewer / more) for fewer, more in itertools.pairwise(errors)]
    assert slopes == pytest.approx([4] * 3, abs=0.25)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_rebuilt_average_is_ten_times_closer_than_any_stored_one(tmp_path, dtype, launches):
    tracked = EMACallback([PowerDecay(0.075), PowerDecay(0.15)])
    snapshots = EMASnapshotCallback(tmp_path, 10, dtype=dtype)
    fit(tracked, snapshots, max_iter=200)
    assert [len(rows[0]) - 1 for op, rows in launches if op == "average"] == [2] * 400
    for index, rebuilt in enumerate(reconstruct_ema(tmp_path, [0.075, 0.15])):
        truth = tracked.ema.model_state_dict(index)
        nearest = min(distance(snapshots.ema.model_state_dict(k), truth) for k in (0, 1))
        assert distance(rebuilt, truth) < nearest / 10


def test_snapshots_carry_the_averages_own_step(tmp_path):
    def step(model, batch):
        seen.append(1)
        return mse(model, batch) * (math.inf if 10 < len(seen) <= 20 or len(seen) == 23 else 1)

    seen, at_thirty, tracked = [], {}, EMACallback(PowerDecay(0.075))

    def keep(iteration):
        if iteration == 30:
            at_thirty.update(job.whole(dict(tracked.ema.model_state_dict())))

    fit(
        EMASnapshotCallback(tmp_path, 2),
        tracked,
        FunctionCallback(on_training_step_end=keep),
        step=step,
        max_iter=33,
    )
    assert _snapshots.iterations_in(LocalPath(tmp_path)) == [
        2,
        4,
        6,
        8,
        10,
        22,
        24,
        26,
        28,
        30,
        32,
        33,
    ]
    with _snapshots.reading(_snapshots.path_for(tmp_path, 30)) as reader:
        assert reader.manifest["steps"] == 19
    torch.testing.assert_close(reconstruct_ema(tmp_path, 0.075, 30), at_thirty, rtol=0, atol=2e-3)


def test_a_resume_from_an_earlier_checkpoint_sets_the_abandoned_steps_aside(tmp_path):
    def run(name, **settings):
        job.train(
            tmp_path / name, EMASnapshotCallback(tmp_path / name / "s", 2), save_iter=5, **settings
        )
        return reconstruct_ema(tmp_path / name / "s", 0.08)

    unbroken = run("a", max_iter=12)
    run("b", max_iter=16)
    for later in (10, 15, 16):
        (tmp_path / f"b/step-{later:08d}").rename(tmp_path / f"b/was-{later}")
    assert_same(run("b", max_iter=12), unbroken)
    assert _snapshots.iterations_in(LocalPath(tmp_path / "b/s/abandoned-1")) == [
        6,
        8,
        10,
        12,
        14,
        16,
    ]
    job.Net().load_state_dict(unbroken, strict=True)
    with pytest.raises(ValueError, match=r"other sigma_rels: \[0.05, 0.1\], not"):
        job.train(
            tmp_path / "a", EMASnapshotCallback(tmp_path / "a/s", 2, (0.05, 0.2)), max_iter=16
        )


def test_a_parameter_that_thaws_midway(tmp_path):
    model, tracked = small_model(), EMACallback(PowerDecay(0.075))
    model[0].requires_grad_(False)
    thaw = FunctionCallback(
        on_training_step_end=lambda iteration: model[0].weight.requires_grad_(iteration >= 10)
    )
    fit(EMASnapshotCallback(tmp_path, 2), tracked, thaw, model=model)
    rebuilt = reconstruct_ema(tmp_path, 0.075)
    torch.testing.assert_close(rebuilt, dict(tracked.ema.model_state_dict()), rtol=0, atol=1e-3)
    assert len(list(tmp_path.glob("frozen-*"))) == 2


def test_a_long_average_reaches_back_before_a_thaw(tmp_path):
    def step(model, batch):  # Both take the same path, but only one is ever frozen.
        seen.append(1)
        model["thawed"].requires_grad_(len(seen) > 400)
        return (model["thawed"] + model["twin"] * (len(seen) > 400)).sum()

    model, seen = torch.nn.ParameterDict({"thawed": torch.zeros(1), "twin": torch.zeros(1)}), []
    model["thawed"].requires_grad_(False)
    fit(EMASnapshotCallback(tmp_path, 25), model=model, step=step, max_iter=500)
    rebuilt = reconstruct_ema(tmp_path, 0.25)
    # They differ only in that a thawed average starts one step late.
    assert rebuilt["thawed"].item() == pytest.approx(rebuilt["twin"].item(), abs=0.1)
    assert rebuilt["twin"].item() < -1


def test_a_layer_that_came_too_late_for_a_length_is_named(tmp_path):
    def grow(model, iteration):
        if iteration == 160:
            model.append(torch.nn.Linear(1, 1))

    growing = FunctionCallback(on_training_step_end=grow)
    fit(EMASnapshotCallback(tmp_path, 10), growing, max_iter=200)
    with pytest.warns(UserWarning, match=r"only roughly.* lack 3\.weight"):
        reconstruct_ema(tmp_path, 0.25)


def test_the_snapshots_of_a_second_fit_can_be_read(tmp_path):
    model, snapshots = small_model(), EMASnapshotCallback(tmp_path, 10)
    model[0].requires_grad_(False)
    for _ in range(2):
        fit(snapshots, model=model)
    expected = dict(snapshots.ema.model_state_dict(1))
    torch.testing.assert_close(reconstruct_ema(tmp_path, 0.1), expected)


def test_a_frozen_parameter_that_is_changed_by_hand(tmp_path):
    model = small_model()
    codebook = model[0].bias.requires_grad_(False)
    change = FunctionCallback(
        on_after_backward=lambda iteration: codebook.data.add_(iteration == 25)
    )
    fit(EMASnapshotCallback(tmp_path, 2), change, model=model)
    assert_same(reconstruct_ema(tmp_path, 0.08)["0.bias"], codebook)
    assert len(list(tmp_path.glob("frozen-*"))) == 2


def test_snapshots_are_streamed_with_a_progress_bar(tmp_path, monkeypatch, capsys):
    fit(EMASnapshotCallback(tmp_path, 1))
    read, alive, most = _snapshots.Reader.tensor, [], []

    def counting(*arguments):
        alive.append(weakref.ref(tensor := read(*arguments)))
        most.append(sum(each() is not None for each in alive))
        return tensor

    monkeypatch.setattr(_snapshots.Reader, "tensor", counting)
    reconstruct_ema(tmp_path, 0.08)
    assert (len(most), max(most)) == (40 * 2 * 4, 1)
    assert "0/40" in capsys.readouterr().err


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[70] ^= 1
    path.write_bytes(content)


def from_the_future(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("manifest.json", json.dumps({"version": 2}))


@pytest.mark.parametrize(
    ("harm", "options", "message"),
    [
        (lambda path: path.unlink(), [], "00000020.zip is missing"),
        (lambda path: path.write_bytes(path.read_bytes()[:-40]), [], "00000020.zip is damaged"),
        (flip_a_bit, [], "00000020.zip is damaged.*CRC"),
        (lambda path: torch.save({"a": 1}, path), [], "00000020.zip is damaged"),
        (from_the_future, [], "format 2.*Upgrade"),
        (lambda path: [each.unlink() for each in path.parent.iterdir()], [], "no snapshots in"),
        (str, ["--iteration", "23"], "no snapshot of iteration 23. The nearest is 20"),
        (str, ["--sigma-rel", "0.999"], "between 0 and 0.2887"),
    ],
)
def test_a_clear_error(tmp_path, capsys, harm, options, message):
    fit(EMASnapshotCallback(tmp_path, 10))
    harm(_snapshots.path_for(tmp_path, 20))
    out = tmp_path / "out.pt"
    assert main(["posthoc", str(tmp_path), "--sigma-rel", "0.1", "--out", str(out), *options]) == 2
    assert re.search(message, capsys.readouterr().err)
    assert not out.exists()


def test_the_command_and_a_length_that_the_snapshots_cannot_give(tmp_path):
    fit(EMASnapshotCallback(tmp_path, 10))
    assert (
        main(["posthoc", str(tmp_path), "--sigma-rel", "0.08", "--out", str(tmp_path / "o.pt")])
        == 0
    )
    assert_same(torch.load(tmp_path / "o.pt", weights_only=True), reconstruct_ema(tmp_path, 0.08))
    with pytest.warns(UserWarning, match="only roughly"):
        reconstruct_ema(tmp_path, 0.005)


def test_a_failed_write_leaves_no_snapshot(tmp_path, monkeypatch):
    monkeypatch.setattr(_snapshots, "raw_bytes", lambda tensor: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        fit(EMASnapshotCallback(tmp_path, 1))
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_the_demos_sweep(tmp_path, capsys):
    assert main(["demo", "--steps", "30", "--sweep", "--plot", str(tmp_path / "p.png")]) == 0
    output = capsys.readouterr().out
    table = dict(re.findall(r"(?m)^ +(0\.\d+)  (\d\.\d+)", output))
    assert (len(table), table["0.100"]) == (9, re.search(r"averaged weights: (\S+)", output)[1])
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")


def test_a_frozen_tensor_that_changes_but_keeps_its_sum(tmp_path):
    model = small_model()
    model.mask = torch.nn.Parameter(torch.tensor([1.0, 1, 0, 0]), requires_grad=False)

    def regrow(iteration):
        if iteration == 25:
            model.mask.data = model.mask.flip(0)

    fit(
        FunctionCallback(on_training_step_end=regrow),
        EMASnapshotCallback(tmp_path, 10),
        model=model,
    )
    masks = [reconstruct_ema(tmp_path, 0.1, iteration)["mask"].tolist() for iteration in (20, 30)]
    assert masks == [[1, 1, 0, 0], [0, 0, 1, 1]]


def test_past_a_limit_snapshots_are_thinned_and_the_result_stays_close(tmp_path, monkeypatch):
    tracked, solved, solve = EMACallback(PowerDecay(0.075)), [], _profiles.solve
    fit(tracked, EMASnapshotCallback(tmp_path, 1), max_iter=200)
    monkeypatch.setattr("corehooks.ema.posthoc._MOST_PROFILES", 80)
    monkeypatch.setattr(_profiles, "solve", lambda *given: solved.append(given[0]) or solve(*given))
    rebuilt = reconstruct_ema(tmp_path, 0.075)
    assert list(map(len, solved)) == [80]
    torch.testing.assert_close(rebuilt, dict(tracked.ema.model_state_dict()), rtol=0, atol=1e-5)
