import copy
import pickle

import pytest
import torch
from torch import nn
from torch.amp import GradScaler
from torch.optim import LBFGS, SGD, AdamW, SparseAdam
from torch.optim.lr_scheduler import OneCycleLR

from corehooks import EMA, MasterWeightOptimizer
from tests.helpers import assert_same, backward, cloned, perturb, small_model, train

pytestmark = pytest.mark.usefixtures("backend")


def masters(optimizer):
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]


def pair(dtype=torch.bfloat16):
    model = small_model(dtype)
    return model, MasterWeightOptimizer(model.parameters(), AdamW, lr=1e-3)


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler")  # The first step is skipped.
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("clip", ["model", "groups"])
@pytest.mark.parametrize("zero", ["optimizer", "model", "in place"])
def test_it_equals_the_recipe_written_out(dtype, clip, zero):
    def groups(tensors):
        return [{"params": tensors[:2], "weight_decay": 0.5}, {"params": tensors[2:]}]

    model = small_model(dtype)
    twin, device = copy.deepcopy(model), model[0].weight.device.type
    wide = [parameter.detach().float().requires_grad_() for parameter in twin.parameters()]
    ours = MasterWeightOptimizer(groups(list(model.parameters())), AdamW)
    theirs = AdamW(groups(wide))
    schedules = [OneCycleLR(optimizer, 0.01, total_steps=9) for optimizer in (ours, theirs)]
    our_scaler, their_scaler = (GradScaler(device, init_scale=2.0**18) for _ in range(2))
    for step in range(8):
        for micro in (2 * step, 2 * step + 1):
            backward(model, micro, our_scaler)
            backward(twin, micro, their_scaler)
            assert ours.param_groups[0]["lr"] == theirs.param_groups[0]["lr"]
        for master, parameter in zip(wide, twin.parameters(), strict=True):
            master.grad, parameter.grad = parameter.grad.float(), None
        our_scaler.unscale_(ours)
        their_scaler.unscale_(theirs)
        nn.utils.clip_grad_norm_(model.parameters() if clip == "model" else masters(ours), 0.1)
        nn.utils.clip_grad_norm_(wide, 0.1)
        for scaler, optimizer in ((our_scaler, ours), (their_scaler, theirs)):
            scaler.step(optimizer)
            scaler.update()
        for schedule in schedules:
            schedule.step()
        (model if zero == "model" else ours).zero_grad(set_to_none=zero != "in place")
        for master, parameter in zip(wide, twin.parameters(), strict=True):
            parameter.data.copy_(master)
    assert_same([masters(ours), model.state_dict()], [wide, twin.state_dict()])
    assert theirs.state
    assert (our_scaler.get_scale() < 2**18) == (dtype == torch.float16)


def test_steps_too_small_for_bf16_add_up():
    parameter = nn.Parameter(torch.ones(3, dtype=torch.bfloat16))
    optimizer = MasterWeightOptimizer([parameter], SGD, lr=2**-12)
    parameter.grad = torch.ones_like(parameter)
    for _ in range(256):
        optimizer.step()
    assert parameter.tolist() == [1 - 2**-4] * 3
    assert parameter.grad.dtype == parameter.grad_dtype == torch.bfloat16


def test_mixed_dtypes_names_and_a_group_added_later():
    model = nn.ModuleList([nn.Linear(2, 2).bfloat16(), nn.Linear(2, 2), nn.Linear(2, 2).half()])
    optimizer = MasterWeightOptimizer(model[:2].named_parameters(), SGD, lr=1)
    optimizer.add_param_group({"params": model[2].named_parameters(), "lr": 2})
    with pytest.raises(ValueError, match="listed twice"):
        optimizer.add_param_group({"params": model[2].named_parameters()})
    for parameter in model.parameters():
        parameter.data.zero_()
    sum(layer.weight.float().sum() for layer in model).backward()
    optimizer.step()
    assert [layer.weight[0, 0].item() for layer in model] == [-1, -1, -2]
    assert not any(layer.bias.any() for layer in model)
    assert optimizer.param_groups[0]["params"][2] is model[1].weight


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_that_is_cast_or_moved_later_is_an_error(dtype):
    model, optimizer = pair(dtype)
    if dtype == torch.float32:
        model.bfloat16()
    else:
        torch.utils.swap_tensors(model[0].bias, nn.Parameter(model[0].bias.detach().to("meta")))
    with pytest.raises(RuntimeError, match="Build the optimizer after"):
        optimizer.step()


def test_closures_and_sparse_gradients():
    model = small_model(torch.bfloat16)
    optimizer = MasterWeightOptimizer(model.parameters(), LBFGS, max_iter=10)

    def closure():
        optimizer.zero_grad()
        return backward(model)

    assert closure() == optimizer.step(closure) > 10 * closure()
    table = nn.Embedding(4, 2, sparse=True).bfloat16()
    before, optimizer = (
        table.weight.clone(),
        MasterWeightOptimizer(table.parameters(), SparseAdam, lr=1),
    )
    table(torch.tensor([1])).sum().backward()
    optimizer.step()
    assert (table.weight != before).any(1).tolist() == [False, True, False, False]


def test_weights_that_are_written_later_reach_the_masters():
    model, optimizer = pair()
    train(model, optimizer, 3)
    before = [master.detach().clone() for master in masters(optimizer)]
    model[0].weight.data[0, 0] = before[0][0, 0] = 5
    optimizer.step()
    assert_same(masters(optimizer), before)


@pytest.mark.parametrize("order", ["model first", "optimizer first", "pickle", "deepcopy"])
def test_a_resumed_run_equals_an_unbroken_one(order):
    model, optimizer = pair()
    train(model, optimizer, 3)
    if order.endswith("first"):
        other_model, other = pair()
        loads = [(other_model, model), (other, optimizer)]
        for target, source in loads if order == "model first" else reversed(loads):
            target.load_state_dict(copy.deepcopy(source.state_dict()))
    elif order == "pickle":
        other_model, other = pickle.loads(pickle.dumps((model, optimizer)))
    else:
        other_model, other = copy.deepcopy((model, optimizer))
    train(model, optimizer, 3, start=3)
    train(other_model, other, 3, start=3)
    assert_same(other.state_dict(), optimizer.state_dict())
    assert_same(other_model.state_dict(), model.state_dict())
    assert other.state_dict()["state"][0]["master_weight"].dtype == torch.float32


def test_state_from_before_the_first_step_from_a_plain_optimizer_and_from_another_model():
    model, optimizer = pair()
    optimizer.load_state_dict(pair()[1].state_dict())
    train(model, optimizer, 1)
    plain = AdamW(model.parameters())
    train(model, plain, 2)
    optimizer.load_state_dict(plain.state_dict())
    train(model, optimizer, 1)
    assert optimizer.state_dict()["state"][0]["step"] == 3
    wider = nn.Sequential(nn.Linear(4, 9), nn.Linear(9, 1)).bfloat16()
    with pytest.raises(ValueError, match="another model's"):
        optimizer.load_state_dict(MasterWeightOptimizer(wider.parameters(), AdamW).state_dict())


def test_validation_leaves_the_masters_alone():
    results = []
    for validate in (False, True):
        torch.manual_seed(0)
        model, optimizer = pair()
        ema = EMA(model, 0.5, optimizer=optimizer)
        for step in range(4):
            train(model, optimizer, 1, step)
            ema.update()
            if validate:
                with ema.swapped():
                    optimizer.state_dict()
        results.append(masters(optimizer))
    assert_same(*results)


def test_the_ema_follows_the_masters_and_starts_from_loaded_weights():
    model, optimizer = pair()
    perturb(model)
    ema = EMA(model, 0.0, optimizer=optimizer)
    assert_same(ema.model_state_dict()["0.weight"], model[0].weight.float())
    train(model, optimizer, 2)
    ema.update()
    assert_same(list(ema.model_state_dict().values()), masters(optimizer))
    assert not torch.equal(masters(optimizer)[0], model[0].weight.float())


def test_one_pass_and_two_give_the_same_bits():
    results = []
    for fused in (False, True):
        torch.manual_seed(0)
        model = nn.Sequential(small_model(torch.bfloat16), nn.BatchNorm1d(1).bfloat16())
        optimizer = MasterWeightOptimizer(model[0].parameters(), AdamW, lr=0.01)
        emas = [EMA(model, [0.5, 0.9], optimizer=optimizer, exclude="0.2.bias") for _ in range(2)]
        for step in range(3):
            backward(model, step)
            if fused:
                with emas[0].fused_update(), emas[1].fused_update():
                    optimizer.step()
                with emas[0].fused_update():
                    pass  # As when the scaler skips the step.
            else:
                optimizer.step()
                assert all(ema.update() for ema in emas)
            optimizer.zero_grad()
        train(model, optimizer, 1)
        results.append([cloned(model.state_dict()), *(ema.state_dict() for ema in emas)])
    assert_same(*results)
    with pytest.raises(ValueError, match="one MasterWeightOptimizer"), EMA(model).fused_update():
        pass


@pytest.mark.parametrize("sparse", [False, True])
def test_a_closure_adds_to_gradients_that_were_looked_at_midway(sparse):
    table = nn.Embedding.from_pretrained(torch.zeros(1, 1).bfloat16(), False, sparse=sparse)
    optimizer = MasterWeightOptimizer(table.parameters(), SGD, lr=1)

    def add(gradient):
        (table(torch.tensor(0)) * gradient).sum().backward()

    add(1)
    assert masters(optimizer)[0].grad.dtype == torch.float32
    add(2)
    optimizer.step(lambda: add(4))
    assert table.weight.item() == -7


@pytest.mark.parametrize(("gradient", "expected"), [([2.0], -2), (None, 0)])
def test_a_gradient_that_is_replaced_through_the_groups(gradient, expected):
    parameter = nn.Parameter(torch.zeros(1, dtype=torch.bfloat16))
    optimizer = MasterWeightOptimizer([parameter], SGD, lr=1)
    parameter.sum().backward()
    masters(optimizer)[0].grad = gradient and torch.tensor(gradient)
    optimizer.step()
    assert parameter.item() == expected


def test_freezing_a_master_is_refused():
    model, optimizer = pair()
    masters(optimizer)[0].requires_grad_(False)
    with pytest.raises(RuntimeError, match="the model's own parameters"):
        train(model, optimizer, 1)


def test_leaving_a_nested_fused_update_does_not_cancel_the_outer_one():
    model, optimizer = pair()
    outer, inner = (EMA(model, optimizer=optimizer) for _ in range(2))
    with outer.fused_update():
        with inner.fused_update(), outer.fused_update():
            pass
        train(model, optimizer, 2)
    with outer.fused_update(), outer.fused_update():
        train(model, optimizer, 1)
    assert (outer.num_updates, inner.num_updates) == (2, 0)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_load_that_leaves_the_moments_out_says_so_and_its_cure_works(tmp_path):
    import torch.distributed.checkpoint as dcp

    model, optimizer = pair()
    train(model, optimizer, 3)
    dcp.save({"optimizer": optimizer}, checkpoint_id=tmp_path)
    model, fresh = pair()
    with pytest.raises(RuntimeError, match="one step with zero gradients"):
        dcp.load({"optimizer": fresh}, checkpoint_id=tmp_path)
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    fresh.step()
    dcp.load({"optimizer": fresh}, checkpoint_id=tmp_path)
    assert_same(fresh.state_dict(), optimizer.state_dict())


def test_a_parameter_finds_its_masters_state():
    model, optimizer = pair()
    assert optimizer.state[model[0].weight] == {}
    train(model, optimizer, 1)
    moment = optimizer.state[model[0].weight]["exp_avg"]
    assert model[0].weight in optimizer.state
    assert moment is optimizer.state.get(model[0].weight)["exp_avg"]
    assert moment is optimizer.state_dict()["state"][0]["exp_avg"]


@pytest.mark.parametrize("inner", [AdamW, torch.optim.Adagrad])
def test_a_frozen_parameter_gets_its_master_when_it_thaws(inner):
    results = []
    for frozen in (False, True):
        torch.manual_seed(0)
        model = small_model(torch.bfloat16)
        model[0].requires_grad_(not frozen)
        optimizer = MasterWeightOptimizer(model.parameters(), inner)
        model[0].requires_grad_(False)
        train(model, optimizer, 2)
        assert (masters(optimizer)[0] is model[0].weight) == frozen
        model[0].requires_grad_(True)
        train(model, optimizer, 2)
        results.append(optimizer.state_dict())
    assert_same(*results)
    refrozen = MasterWeightOptimizer(model.requires_grad_(False).parameters(), inner)
    refrozen.load_state_dict(results[0])
    assert_same(refrozen.state_dict(), results[0])


def test_a_look_at_one_group_touches_no_other():
    parameters = [nn.Parameter(torch.ones(2, dtype=torch.bfloat16)) for _ in range(2)]
    optimizer = MasterWeightOptimizer([{"params": [each]} for each in parameters], SGD, lr=1)
    sum(parameters).sum().backward()
    assert optimizer.param_groups[0]["params"][0].grad.dtype == torch.float32
    assert parameters[1].grad.dtype == torch.bfloat16


def test_after_a_clipped_step_the_gradients_are_clipped():
    model, optimizer = pair()
    backward(model)
    nn.utils.clip_grad_norm_(masters(optimizer), 1e-3)
    expected = [master.grad.bfloat16() for master in masters(optimizer)]
    optimizer.step()
    assert_same([parameter.grad for parameter in model.parameters()], expected)


def test_the_inner_optimizers_own_methods_reach_the_model():
    class Halving(SGD):
        mode = "train"

        @torch.no_grad()
        def eval(self):
            self.mode = "eval"
            torch._foreach_mul_(self.param_groups[0]["params"], 0.5)

    model = small_model(torch.bfloat16)
    optimizer = MasterWeightOptimizer(model.parameters(), Halving)
    model[0].weight.data.fill_(4)
    optimizer.eval()
    assert (optimizer.mode, model[0].weight.unique().tolist()) == ("eval", [2])
    assert not hasattr(optimizer, "train")


@pytest.mark.parametrize("change", [lambda data: data.float(), lambda data: data[:2]])
def test_a_parameter_that_is_upcast_or_resized_later_is_an_error(change):
    model, optimizer = pair()
    model[0].weight.data = change(model[0].weight.data)
    with pytest.raises(RuntimeError, match="Build the optimizer after"):
        optimizer.step()


class Composite(torch.optim.Optimizer):
    """Shares its groups and its state with optimizers of its own, as many a Muon does."""

    def __init__(self, groups):
        super().__init__(groups, {})
        self.parts = [AdamW([group]) for group in self.param_groups]
        for part in self.parts:
            part.state = self.state

    def step(self, closure=None):
        for part in self.parts:
            part.step()


def test_a_composite_optimizer_keeps_its_scheduler_and_its_state():
    model = small_model(torch.bfloat16)
    before = copy.deepcopy(model.state_dict())
    groups = [{"params": layer.parameters(), "lr": 0.1} for layer in model[::2]]
    optimizer = MasterWeightOptimizer(groups, Composite)
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.0)
    train(model, optimizer, 1)
    assert_same(model.state_dict(), before)
    assert all("exp_avg" in entry for entry in optimizer.state_dict()["state"].values())
