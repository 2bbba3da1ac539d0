"""FusedAdamW as an ordinary optimizer."""

import contextlib
import copy
import gc
import math
import pickle
import warnings
import weakref
from functools import partial

import pytest
import torch
from torch import nn
from torch.amp import GradScaler
from torch.optim import AdamW
from torch.optim.lr_scheduler import OneCycleLR

from corehooks import EMA, FusedAdamW, MasterWeightOptimizer, Trainer, ops
from corehooks.callbacks import EMACallback, GradClipCallback
from corehooks.optim._step_plan import StepPlan
from corehooks.testing import Recorder
from tests.helpers import allocations, assert_same, backward, batches, mse, small_model, train

BF16 = torch.bfloat16
OURS = {"fused": FusedAdamW, "masters": partial(MasterWeightOptimizer, optimizer_class=AdamW)}


def pair(dtype=BF16, **options):
    model = small_model(dtype)
    return model, FusedAdamW(model.parameters(), **options)


@pytest.mark.usefixtures("backend")
@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler")
@pytest.mark.parametrize("unscale", [False, True])
def test_a_scaler_a_scheduler_and_a_clip_work_as_with_torchs(unscale):
    model, ours = pair(torch.float32, max_grad_norm=0.1)
    twin = copy.deepcopy(model)
    theirs, device = AdamW(twin.parameters()), model[0].weight.device.type
    runs = [
        (m, o, GradScaler(device), OneCycleLR(o, 0.01, 9))
        for m, o in ((model, ours), (twin, theirs))
    ]
    for step in range(6):
        for network, optimizer, scaler, schedule in runs:
            backward(network, step, scaler)
            network[0].bias.grad[0] *= math.inf if step == 2 else 1
            if unscale or optimizer is theirs:
                scaler.unscale_(optimizer)
            if optimizer is theirs:
                norm = nn.utils.clip_grad_norm_(twin.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
            schedule.step()
            optimizer.zero_grad()
    torch.testing.assert_close([model.state_dict(), ours.grad_norm], [twin.state_dict(), norm])
    assert (ours.state[model[0].bias]["step"].item(), runs[0][2].get_scale()) == (5, 2**15)


def test_a_closure_and_fp32_gradients_on_16_bit_parameters():
    parameter = nn.Parameter(torch.zeros(1, dtype=BF16))
    parameter.grad_dtype = torch.float32
    optimizer = FusedAdamW([parameter], max_grad_norm=math.inf)

    def closure():
        for _ in range(512):
            parameter.sum().backward()
        return 5

    with torch.no_grad():
        assert (optimizer.step(closure), optimizer.grad_norm.item()) == (5, 512)


def test_frozen_parameters_have_no_state_until_they_thaw():
    model, optimizer = pair()
    model[0].requires_grad_(False)
    train(model, optimizer, 2)
    assert list(optimizer.state_dict()["state"]) == [2, 3]
    model[0].requires_grad_(True)
    train(model, optimizer, 1)
    assert [optimizer.state[p]["step"].item() for p in model.parameters()] == [1, 1, 3, 3]
    assert optimizer.param_groups[0]["params"][0] is model[0].weight


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize(
    "dtypes", [(BF16, torch.float32), (torch.float32, BF16), (BF16, torch.half)]
)
def test_state_follows_a_model_that_is_cast(dtypes):
    model, optimizer = pair(dtypes[0], lr=0)
    ema = EMA(model, 0, optimizer=optimizer)
    train(model, optimizer, 1)
    model.to(dtypes[1])[0].weight.data.fill_(3)
    with ema.fused_update():
        train(model, optimizer, 1)
    state = optimizer.state[model[0].weight]
    assert (state["step"].item(), "master_weight" in state) == (2, dtypes[1].itemsize == 2)
    assert ema.model_state_dict()["0.weight"].unique().tolist() == [3]


@pytest.mark.usefixtures("backend")
@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("way", ["state", "pickle", "dcp", "helpers", "flat helpers"])
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, way):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint import state_dict as helpers

    (model, optimizer), (other_model, other) = (pair(max_grad_norm=0.5) for _ in range(2))
    options = helpers.StateDictOptions(flatten_optimizer_state_dict=way == "flat helpers")
    helpers.get_state_dict(model, optimizer)
    train(model, optimizer, 3)
    if way == "state":
        other.load_state_dict(optimizer.state_dict())
        other_model.load_state_dict(model.state_dict())
    elif way == "pickle":
        other_model, other = pickle.loads(pickle.dumps((model, optimizer)))
    elif way == "dcp":
        dcp.save({"model": model, "optimizer": optimizer}, checkpoint_id=tmp_path)
        dcp.load({"model": other_model, "optimizer": other}, checkpoint_id=tmp_path)
    else:
        names = ("model_state_dict", "optim_state_dict")
        saved, loaded = (
            dict(zip(names, helpers.get_state_dict(*each, options=options), strict=True))
            for each in ((model, optimizer), (other_model, other))
        )
        dcp.save(saved, checkpoint_id=tmp_path)
        dcp.load(loaded, checkpoint_id=tmp_path)
        helpers.set_state_dict(other_model, other, **loaded, options=options)
    train(model, optimizer, 3, start=3)
    train(other_model, other, 3, start=3)
    assert_same(other.state_dict()["state"], optimizer.state_dict()["state"])
    assert_same(other_model.state_dict(), model.state_dict())
    assert other.state_dict()["state"][0]["step"] == 6


@pytest.mark.parametrize("source", ["torch", "masters"])
def test_it_goes_on_from_the_state_of_the_other_two(source):
    model = small_model(BF16 if source == "masters" else torch.float32)
    earlier = (OURS["masters"] if source == "masters" else AdamW)(model.parameters(), lr=0.02)
    train(model, earlier, 3)
    optimizer = FusedAdamW((twin := copy.deepcopy(model)).parameters())
    optimizer.load_state_dict(earlier.state_dict())
    assert_same(optimizer.state_dict()["state"], earlier.state_dict()["state"])
    train(model, earlier, 1)
    train(twin, optimizer, 1)
    torch.testing.assert_close(optimizer.state_dict()["state"], earlier.state_dict()["state"])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (partial(AdamW, amsgrad=True), "amsgrad"),
        (partial(torch.optim.Adam, weight_decay=0.1), "coupled"),
        (partial(torch.optim.SGD, momentum=0.9), "not AdamW's"),
        (lambda parameters: AdamW([*parameters][:2]), r"groups of \[2\]"),
        (lambda parameters: AdamW([*parameters][::-1]), "another model's"),
    ],
)
def test_state_that_it_cannot_go_on_from_is_refused_whole(make, message):
    model, optimizer = pair()
    train(model, optimizer, 1)
    train(model, other := make(model.parameters()), 1)
    before = copy.deepcopy(optimizer.state_dict())
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(other.state_dict())
    assert_same(optimizer.state_dict(), before)


@pytest.mark.parametrize(
    "options",
    [{"lr": -1}, {"lr": "1e-3"}, {"betas": (0.9, 1)}, {"max_grad_norm": 0}, {"maximize": "false"}],
)
def test_bad_arguments(options):
    with pytest.raises((ValueError, TypeError), match=f"{next(iter(options))} must"):
        pair(**options)


def test_a_bad_gradient_in_a_later_group_leaves_all_as_it_was():
    dense, table = nn.Linear(2, 2), nn.Embedding(3, 2, sparse=True)
    optimizer = FusedAdamW([{"params": each.parameters()} for each in (dense, table)])
    dense(table(torch.tensor(1))).sum().backward()
    before = dense.weight.detach().clone()
    with pytest.raises(TypeError, match="sparse"):
        optimizer.step()
    assert_same(dense.weight, before)


@pytest.mark.parametrize("kind", OURS)
def test_load_hooks_fire_and_a_step_inside_a_swap_is_refused(kind):
    model, seen = small_model(BF16), []
    optimizer = OURS[kind](model.parameters())
    optimizer.register_load_state_dict_pre_hook(
        lambda _, state: {**state, "param_groups": [{**state["param_groups"][0], "lr": 7}]}
    )
    optimizer.register_load_state_dict_post_hook(lambda o: seen.append(o.param_groups[0]["lr"]))
    optimizer.load_state_dict(optimizer.state_dict())
    assert seen == [7]
    with EMA(model).swapped(), pytest.raises(RuntimeError, match="refused inside swapped"):
        optimizer.step()


def test_a_step_is_two_passes_and_takes_next_to_no_memory(launches):
    model = nn.Linear(1000, 1000).to(BF16)
    optimizer = FusedAdamW(model.parameters(), max_grad_norm=1)
    ema = EMA(model, optimizer=optimizer)
    model(torch.ones(1000, dtype=BF16)).sum().backward()
    for _ in range(2):
        launches.clear()
        with allocations() as sizes, ema.fused_update():
            optimizer.step()
    assert [name for name, _ in launches] == ["squares", "adamw_with_masters", "count"]
    assert sum(sizes) < 4000


def test_the_norm_has_the_same_bits_on_any_number_of_threads():
    parameter, norms, threads = nn.Parameter(torch.zeros(5_000_001)), set(), torch.get_num_threads()
    parameter.grad, optimizer = (
        torch.randn_like(parameter),
        FusedAdamW([parameter], max_grad_norm=1),
    )
    try:
        for count in (1, 2, 3):
            torch.set_num_threads(count)
            optimizer.step()
            norms.add(optimizer.grad_norm.item())
    finally:
        torch.set_num_threads(threads)
    assert list(norms) == [pytest.approx(parameter.grad.double().norm().item(), rel=1e-7)]


def test_the_logged_norm_is_from_before_any_clip():
    norms = []
    for callbacks in ([], [GradClipCallback(1e-3)]):
        torch.manual_seed(0)
        recorder, (model, optimizer) = (
            Recorder("on_log_metrics"),
            pair(torch.float32, max_grad_norm=0.1),
        )
        Trainer([recorder, *callbacks], max_iter=1).fit(model, optimizer, batches(), step=mse)
        norms.append(recorder.calls[0].arguments["metrics"]["optim/grad_norm"])
    assert norms[0] == pytest.approx(norms[1]) and norms[0] > 0.1


def test_the_trainer_resumes_it_exactly(tmp_path):
    def run(folder, steps):
        torch.manual_seed(0)
        (model, optimizer), averaging = pair(max_grad_norm=0.5), EMACallback(update_iter=2)
        trainer = Trainer([averaging], max_iter=steps, checkpoint_dir=tmp_path / folder)
        trainer.fit(model, optimizer, batches(dtype=BF16), step=mse)
        return [model.state_dict(), optimizer.state_dict(), averaging.state_dict()]

    run("broken", 3)
    assert_same(run("broken", 8), run("whole", 8))


@pytest.mark.gpu
def test_a_step_can_be_captured_in_a_cuda_graph():
    parameters = [nn.Parameter(torch.ones(9, device="cuda", dtype=BF16)) for _ in range(2)]
    rate = torch.tensor(0.1, device="cuda")
    eager, captured = (FusedAdamW([p], lr=rate, max_grad_norm=1) for p in parameters)
    for parameter, optimizer in zip(parameters, (eager, captured), strict=True):
        parameter.grad = torch.ones_like(parameter)
        optimizer.step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured.step()
    for _ in range(2):
        rate *= 2
        graph.replay()
        eager.step()
    assert_same(eager.state_dict()["state"], captured.state_dict()["state"])


@pytest.mark.usefixtures("backend")
def test_a_scale_whose_square_overflows_changes_no_step():
    results = []
    for scale in (1.0, 2.0**100):
        torch.manual_seed(0)
        model, optimizer = pair(max_grad_norm=0.1)
        for parameter in model.parameters():
            parameter.grad_dtype = torch.float32  # On CUDA, the scaler cannot check bf16 ones.
        backward(model, 0, scaler := GradScaler(model[0].weight.device.type, scale))
        scaler.step(optimizer)
        results.append([optimizer.grad_norm, optimizer.state_dict()["state"]])
    assert_same(*results)


def test_a_scaler_steps_an_optimizer_that_has_no_gradient():
    (model, busy), (_, idle), scaler = pair(), pair(max_grad_norm=1), GradScaler("cpu")
    backward(model, 0, scaler)
    for optimizer in (busy, idle):
        scaler.step(optimizer)
    assert (bool(busy.state), bool(idle.state)) == (True, False)


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("kind", OURS)
def test_an_update_sees_what_was_written_since_the_step(kind):
    model = small_model(BF16)
    optimizer = OURS[kind](model.parameters())
    ema = EMA(model, 0.0, optimizer=optimizer)
    backward(model, 0)
    optimizer.step()
    model[0].weight.data.fill_(4)  # No master is near that, whatever was drawn.
    ema.update()
    average = ema.model_state_dict()
    assert (average["0.weight"] == 4).all()
    assert not torch.equal(average["0.bias"], model[0].bias.float())  # Still the master's bits.


def test_it_takes_the_arguments_that_choose_torchs_implementation():
    model, optimizer = pair(fused=True, foreach=False, amsgrad=False)
    twin = copy.deepcopy(model)
    train(model, optimizer, 2)
    train(twin, FusedAdamW(twin.parameters()), 2)
    assert_same(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 1, "skip_spikes": 6}])
def test_it_steps_with_only_an_empty_group(options):
    optimizer = FusedAdamW([{"params": []}], **options)
    optimizer.step()
    assert optimizer.state_dict()["state"] == {}


@pytest.mark.parametrize("kind", OURS)
def test_a_compiled_step_equals_a_plain_one(kind):
    model = small_model(BF16)
    twin, optimizer = copy.deepcopy(model), OURS[kind](model.parameters())
    optimizer.step = torch.compile(optimizer.step, backend="eager")
    train(model, optimizer, 2)
    train(twin, OURS[kind](twin.parameters()), 2)
    assert_same(model.state_dict(), twin.state_dict())


def test_the_state_of_a_group_that_is_hidden_for_a_step_is_kept():
    """DeepSpeed's ZeRO shows an optimizer one group at a time."""
    model = small_model()
    optimizer = FusedAdamW([{"params": layer.parameters()} for layer in model[::2]])
    groups = optimizer.param_groups
    for step in range(3):
        backward(model, step)
        for group in groups:
            optimizer.param_groups = [group]
            optimizer.step()
    assert [optimizer.state[each]["step"].item() for each in model.parameters()] == [3] * 4


def move(tensor):
    tensor.data = tensor.data.clone()


def transpose_memory(tensor):
    tensor.data = tensor.data.t().contiguous().t()


BETWEEN_STEPS = {
    "a weight moves": lambda weight, state: move(weight),
    "a moment moves": lambda weight, state: move(state["exp_avg"]),
    "a count moves": lambda weight, state: move(state["step"]),
    "a moment is replaced": lambda weight, state: state.update(exp_avg=state["exp_avg"].clone()),
    "a weight gets other strides": lambda weight, state: transpose_memory(weight),
    "a gradient gets other strides": lambda weight, state: transpose_memory(weight.grad),
}


@pytest.mark.filterwarnings("ignore::corehooks.ops.FallbackWarning")
@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("change", BETWEEN_STEPS.values(), ids=BETWEEN_STEPS)
def test_a_step_finds_tensors_whose_memory_has_changed_since_the_last(change):
    model, optimizer = pair()
    twin, unchanged = copy.deepcopy((model, optimizer))
    train(twin, unchanged, 4)
    train(model, optimizer, 2)
    backward(model, 2)
    weight = model[0].weight
    old_memory = [each.detach() for each in (weight, *optimizer.state[weight].values())]
    change(weight, optimizer.state[weight])
    optimizer.step()
    optimizer.zero_grad()
    del old_memory  # Until here, so that a step at old addresses is wrong and does not crash.
    train(model, optimizer, 1, start=3)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    torch.testing.assert_close(optimizer.state_dict()["state"], unchanged.state_dict()["state"])


def test_a_later_step_refuses_freed_state_and_a_gradient_that_overlaps_it():
    model, optimizer = pair(torch.float32)
    train(model, optimizer, 2)
    backward(model)
    before, state = model[0].weight.detach().clone(), optimizer.state[model[0].weight]
    gradient, model[2].bias.grad = model[2].bias.grad, state["exp_avg"][0, : len(model[2].bias)]
    with pytest.raises(ValueError, match="shares memory"):
        optimizer.step()
    assert_same(model[0].weight, before)

    model[2].bias.grad = gradient
    optimizer.step()
    before = model[0].weight.detach().clone()
    state["exp_avg_sq"].untyped_storage().resize_(0)
    with pytest.raises((ValueError, RuntimeError), match=r"freed|memory"):
        optimizer.step()
    assert_same(model[0].weight, before)


def test_no_gradient_outlives_zero_grad():
    model, optimizer = pair(max_grad_norm=1)
    for step in range(3):
        backward(model, step)
        gradient = weakref.ref(model[0].weight.grad)
        optimizer.step()
        optimizer.zero_grad()
        assert gradient() is None


def test_groups_that_differ_in_rate_and_decay_share_a_launch(backend, launches):
    def groups(parameters):
        own = [
            {"params": [p], "lr": 0.1 / (i + 1), "weight_decay": i / 50}
            for i, p in enumerate(parameters)
        ]
        own[3]["betas"], own[4]["maximize"] = (0.5, 0.9), True
        return own

    # More rows than one CUDA launch holds. No kernel takes the last two.
    ours = [nn.Parameter(torch.randn(index + 1)) for index in range(150)]
    ours += [nn.Parameter(torch.randn(3, dtype=torch.float64)) for _ in range(2)]
    theirs = copy.deepcopy(ours)
    optimizers = FusedAdamW(groups(ours)), torch.optim.AdamW(groups(theirs))
    for step in range(4):
        for index, (first, second) in enumerate(zip(ours, theirs, strict=True)):
            is_idle = step == 2 and index % 3 == 2
            first.grad = second.grad = None if is_idle else torch.randn_like(first)
        launches.clear()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ops.FallbackWarning)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.param_groups[step]["lr"] *= 2
        torch.testing.assert_close(ours, theirs)
    if backend != "reference":
        assert [len(rows) for op, rows in launches if op == "adamw"] == [148, 1, 1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_no_step_is_planned_again_for_other_gradients_or_a_returning_average(monkeypatch, dtype):
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(5))).to(dtype)
    twin = copy.deepcopy(model)
    optimizer, other = (FusedAdamW(each.parameters(), 0.1) for each in (model, twin))
    ema, unfused = EMA(model, 0.5, optimizer=optimizer), EMA(twin, 0.5, optimizer=other)
    planned, plan = [], StepPlan.__init__
    monkeypatch.setattr(StepPlan, "__init__", lambda *given: planned.append(plan(*given)))
    for step in range(20):
        for first, second in zip(model.parameters(), twin.parameters(), strict=True):
            is_idle = step > 3 and torch.rand(()) < 0.5
            first.grad = second.grad = None if is_idle else torch.randn_like(first)
        with ema.fused_update() if step % 2 else contextlib.nullcontext():
            optimizer.step()
        other.step()
        if step % 2:
            unfused.update()
        if step == 7:
            planned.clear()
    assert not planned
    torch.testing.assert_close(ema.model_state_dict(), unfused.model_state_dict(), rtol=0, atol=0)


def test_a_plan_keeps_no_dropped_average_alive():
    model = nn.Linear(4, 4)
    optimizer = FusedAdamW(model.parameters())
    ema = EMA(model, optimizer=optimizer)
    model(torch.ones(4)).sum().backward()
    with ema.fused_update():
        optimizer.step()
    average = weakref.ref(ema.tracked.entries[0].values[0])
    del ema
    gc.collect()
    optimizer.step()
    assert average() is None


def test_an_update_refreshes_and_averages_the_masters_in_one_pass(launches):
    model = nn.Linear(4, 4, bias=False).bfloat16()
    optimizer = FusedAdamW(model.parameters())
    model.weight.grad = torch.ones_like(model.weight)
    optimizer.step()
    ema = EMA(model, 0.0, optimizer=optimizer)
    master = optimizer.state[model.weight]["master_weight"]
    expected = master.clone()
    model.weight.data[0] = expected[0] = 7
    launches.clear()
    ema.update()
    assert [op for op, _ in launches] == ["refresh"]
    assert torch.equal(master, expected)
    assert torch.equal(ema.model_state_dict()["weight"], expected)


def step_with_ones(optimizer, *parameters):
    for parameter in parameters:
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    optimizer.zero_grad()


def test_it_steps_after_its_state_was_read_while_the_model_was_cast():
    model = nn.ParameterList([torch.zeros(4)])
    optimizer = FusedAdamW(model.parameters(), 0.125, weight_decay=0)
    step_with_ones(optimizer, *model)
    optimizer.load_state_dict(optimizer.state_dict())
    EMA(model.bfloat16(), optimizer=optimizer)
    step_with_ones(optimizer, *model.float())
    assert model[0].tolist() == pytest.approx([-0.25] * 4)


@pytest.mark.parametrize("moments", [torch.float32, BF16])
def test_a_cast_and_a_first_gradient_in_one_step_reach_the_right_parameters(moments):
    cast, idle, new = (nn.ParameterList([torch.zeros(4)]) for _ in range(3))
    optimizer = FusedAdamW([*cast, *idle, *new], 0.125, weight_decay=0, moment_dtype=moments)
    step_with_ones(optimizer, *cast, *idle)
    step_with_ones(optimizer, *cast.bfloat16(), *new)
    found = [part[0][0].item() for part in (cast, idle, new)]
    assert found == pytest.approx([-0.25, -0.125, -0.125], abs=2e-3)
    assert "master_weight" in optimizer.state[cast[0]]
