import copy

import pytest
import torch

from corehooks import FusedAdamW, MasterWeightOptimizer
from corehooks._step.skipping import SkipDetector as watch_step, request_skip


class CountsInItsGroups(torch.optim.Optimizer):
    """As apex's and Cosmos's FusedAdam do."""

    def step(self, closure=None):
        if closure is not None:
            closure()
        (group,) = self.param_groups
        group["step"] = group.get("step", 0) + 1
        for parameter in group["params"]:
            if parameter.grad is not None:
                parameter.data -= 0.1 / group["step"] * parameter.grad


OPTIMIZERS = {
    "ours": lambda ps: FusedAdamW(ps, 0.1),
    "masters": lambda ps: MasterWeightOptimizer(ps, torch.optim.AdamW, lr=0.1),
    "fused masters": lambda ps: MasterWeightOptimizer(ps, torch.optim.AdamW, lr=0.1, fused=True),
    "plain": lambda ps: torch.optim.AdamW(ps, 0.1),
    "fused": lambda ps: torch.optim.AdamW(ps, 0.1, fused=True),
    "fused SGD": lambda ps: torch.optim.SGD(ps, 0.1, momentum=0.9, fused=True),
    "counting": lambda ps: CountsInItsGroups(ps, {}),
}


@pytest.mark.parametrize("way", ["plain", "scaler", "closure"])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_skipped_step_is_as_if_its_batch_had_never_come(kind, way):
    start, batches, ends = torch.nn.Linear(3, 2), torch.randn(5, 4, 3), []
    for requests in (True, False):
        model = copy.deepcopy(start)
        optimizer = OPTIMIZERS[kind](model.parameters())
        scaler = torch.amp.GradScaler("cpu", 4.0, enabled=way == "scaler")
        for index, batch in enumerate(batches):
            is_bad, watches = index in (2, 3), []
            if is_bad and not requests:
                continue

            def closure():
                scaler.scale(model(batch).square().sum()).backward()  # noqa: B023
                if requests and index != 4:  # noqa: B023
                    request_skip(optimizer, torch.tensor(is_bad), scaler)  # noqa: B023
                watches.append(watch_step(optimizer, scaler))  # noqa: B023

            if way == "closure":
                optimizer.step(closure)
            else:
                closure()
                scaler.step(optimizer)
                scaler.update()
            assert bool(watches[0].skipped()) == bool(watches[0].skipped()) == is_bad
            optimizer.zero_grad()
        state = optimizer.state_dict()
        ends.append([model.state_dict(), state["state"], state["param_groups"][0].get("step", 0)])
    torch.testing.assert_close(*ends, rtol=0, atol=0)


def test_what_is_no_optimizer_is_refused():
    with pytest.raises(TypeError, match="cannot be skipped"):
        request_skip(object(), torch.tensor(True))


def test_a_scaler_that_the_request_was_not_told_of_does_not_undo_it():
    model, scaler = torch.nn.Linear(3, 2), torch.amp.GradScaler("cpu")
    optimizer, before = OPTIMIZERS["fused"](model.parameters()), model.weight.detach().clone()
    scaler.scale(model(torch.ones(3)).sum()).backward()
    request_skip(optimizer, torch.ones(()))
    scaler.step(optimizer)
    assert torch.equal(model.weight, before)
