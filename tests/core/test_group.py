import copy
import inspect
import pickle
import sys
from dataclasses import dataclass
from typing import ClassVar, Protocol, get_args
from unittest import mock

import pytest

import corehooks
from corehooks import Callback, CallbackError, CallbackGroup, CosmosHooks, Run, missing_hooks
from corehooks.core._contract import HOOKS
from corehooks.core._dispatch import compile_hook
from corehooks.testing import exercise


@dataclass
class Counter:
    count: int = 0

    def on_before_forward(self, iteration=0):
        self.count += 1

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def listener(log, label, priority=0, hooks=("on_before_forward",), error=None):
    def method(self, *arguments):
        log.append(label)
        if error:
            raise error

    return type(label, (), {"priority": priority, **dict.fromkeys(hooks, method)})()


def test_there_are_36_hooks_each_with_a_public_protocol():
    assert (len(HOOKS), len(missing_hooks(object()))) == (36, 28)
    names = {"On" + name[3:].title().replace("_", "") for name in HOOKS}
    assert {each.__name__ for each in get_args(corehooks.AnyCallback.__value__)} == names
    assert names < set(corehooks.__all__)
    assert all(hasattr(corehooks, name) for name in corehooks.__all__)


@pytest.mark.parametrize("name", HOOKS)
def test_every_hook_is_dispatched_by_position_or_keyword(name):
    calls, parameters = [], HOOKS[name].parameters
    group = CallbackGroup([type("Any", (), {name: lambda self, *args: calls.append(args)})()])
    calls.clear()
    values = tuple(range(1, len(parameters) + 1))
    getattr(group, name)(*values)
    getattr(group, name)(**dict(zip(parameters, values, strict=True)))
    getattr(CallbackGroup, name)(group, *values)
    assert calls == [values] * 3
    with pytest.raises(TypeError, match=name):
        getattr(group, name)(*values, 0)


@pytest.mark.parametrize(
    "method",
    [
        lambda self, model_ddp, data_batch, iteration: self.log((model_ddp, data_batch, iteration)),
        lambda self, *args, **kwargs: self.log(args),
        lambda self, model, data, *, iteration: self.log((model, data, iteration)),
        lambda self, model, **kwargs: self.log((model, kwargs["data"], kwargs["iteration"])),
        lambda self, *args, iteration=9: self.log((*args, iteration)),
        lambda self, *, iteration, data, model: self.log((model, data, iteration)),
        lambda self, m, d, i, /, verbose=False: self.log((m, d, i)),
    ],
)
def test_signatures_as_people_write_them(method):
    seen = []
    group = CallbackGroup(
        [type("Real", (), {"on_training_step_start": method, "log": seen.append})()]
    )
    group.on_training_step_start("model", data="batch")
    assert seen == [("model", "batch", 0)]


def test_priorities_ties_add_remove_and_repr():
    log, both = [], ("on_before_forward", "on_after_forward")
    a, b = listener(log, "A", hooks=both), listener(log, "B")
    group = CallbackGroup([a, b, listener(log, "C", {"on_after_forward": -1, both[0]: 0.5}, both)])
    late = listener(log, "D")
    late.priority = 2
    group.add(late)
    assert repr(group).splitlines() == [
        "CallbackGroup(A, B, C, D)",
        "  on_before_forward: D (+2), C (+0.5), A, B",
        "  on_after_forward: A, C (-1)",
    ]
    group.on_before_forward()
    group.remove(a)
    group.remove("D")
    group.on_before_forward()
    assert "".join(log) == "DCAB" + "CB"
    assert (group["B"] is b, a in group, "C" in group, len(group)) == (True, False, True, 2)


def test_a_step_calls_listeners_and_nothing_else():
    class Quiet(Callback):
        def on_app_end(self): ...

    group, calls = CallbackGroup([Quiet(), Counter(), Quiet()]), []
    for _ in range(2):  # The first step is checked for hooks that the loop leaves out.
        group.on_before_forward(0)
    sys.setprofile(
        lambda frame, event, arg: event.endswith("call") and calls.append(arg or frame.f_code)
    )
    group.on_before_forward(1)
    sys.setprofile(None)
    assert calls == [
        group.on_before_forward.__code__,
        Counter.on_before_forward.__code__,
        sys.setprofile,
    ]


def test_equal_callbacks_are_told_apart_and_get_their_own_state():
    first, second = Counter(), Counter()
    group = CallbackGroup([first, second])
    with pytest.raises(CallbackError, match="already"):
        group.add(first)
    first.count = 5
    others = CallbackGroup([Counter(), Counter()])
    others.load_state_dict(group.state_dict())
    assert [other.count for other in others] == [5, 0]
    first.count = 0
    group.remove(second)
    assert [member is first for member in group] == [True]


def test_state_for_a_callback_that_is_gone_or_new():
    state = CallbackGroup({"gone": Counter(1), "kept": Counter(2)}).state_dict()
    with pytest.warns(UserWarning, match="'gone'"):
        CallbackGroup({"kept": Counter()}).load_state_dict(state)
    group = CallbackGroup({"kept": Counter(), "new": Counter(7)})
    with pytest.raises(ValueError, match="'gone' would be lost, and 'new' has none"):
        group.load_state_dict(state)
    assert [member.count for member in group] == [0, 7]
    group = CallbackGroup({**dict(group.items()), "gone": None})
    with pytest.warns(UserWarning, match="'new'"):
        group.load_state_dict(state)
    assert [member.count for member in group] == [2, 7]
    with pytest.raises(ValueError, match="Upgrade"):
        group.load_state_dict({"version": 99})


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))]
)
def test_a_copied_group_calls_the_copies(duplicate):
    counter = Counter()
    counter.group = CallbackGroup([counter])
    twin = duplicate(counter)
    twin.group.on_before_forward(3)
    twin.group.on_before_forward(4)
    assert (counter.count, twin.count) == (0, 2)
    assert (counter.group.run.iteration, twin.group.run.iteration) == (0, 4)


def test_an_error_is_noted_and_the_end_still_reaches_everyone():
    log, error, ending = [], ValueError("first"), ("on_error", "on_app_end")
    callbacks = [
        listener(log, "Fine"),
        listener(log, "Broken", error=error),
        listener(log, "Worse", hooks=ending, error=KeyError("second")),
        listener(log, "Last", hooks=ending),
    ]
    with pytest.raises(ValueError) as caught, CallbackGroup(callbacks) as group:
        group.on_before_forward()
    assert caught.value is error
    assert log == ["Fine", "Broken", "Worse", "Last", "Worse", "Last"]
    assert error.__notes__[0] == "Raised by callback 'Broken' in on_before_forward."
    assert "'Worse' in on_error" in error.__notes__[1]


def test_the_end_comes_once_and_its_errors_are_raised():
    log = []
    with CallbackGroup([listener(log, "End", hooks=["on_app_end", "on_error"])]) as group:
        group.on_app_end()
    group.add(listener(log, "Broken", 1, ["on_app_end"], OSError()))
    with pytest.raises(OSError), group:
        pass
    assert log == ["End", "Broken", "End"]


def test_mistakes_in_using_a_group():
    group = CallbackGroup({"a": Counter()})
    for action, kind, message in [
        (lambda: group.on_nonsense, AttributeError, "on_nonsense"),
        (lambda: group.add(Counter(), "a"), ValueError, "not in use"),
        (lambda: group.remove(Counter()), ValueError, "not in the group"),
        (lambda: group["b"], KeyError, "no callback 'b'"),
        (lambda: CallbackGroup(Counter()), TypeError, "brackets"),
        (lambda: CallbackGroup([group]), CallbackError, "is a group"),
        (lambda: CallbackGroup([Counter, object()]), CallbackError, "(?s)Counter.*class.*no hook"),
        (
            lambda: CallbackGroup([Counter()], require=CosmosHooks),
            CallbackError,
            "on_app_end is req",
        ),
        (
            lambda: group.add(listener([], "X", hooks=["on_attach"], error=OSError("no"))),
            OSError,
            "no",
        ),
    ]:
        with pytest.raises(kind, match=message):
            action()
    assert len(group) == 1


class Sampling(Protocol):
    def on_sample(self, images, step=7): ...


def test_hooks_of_your_own():
    class Saver:
        seen: ClassVar = []
        priority: ClassVar = {"on_sample": 1}

        def on_sample(self, images, *, step):
            self.seen.append((images, step))

    class Wrong:
        def on_sample(self): ...
        def on_smaple(self, images, step): ...

    group = CallbackGroup([Saver(), Counter()], hooks=Sampling)
    group.view(Sampling).on_sample("x")
    copy.deepcopy(group).on_sample("y", step=1)
    assert Saver.seen == [("x", 7), ("y", 1)]
    with pytest.raises(
        CallbackError, match=r"(?s)does not take 'images'.*Did you mean 'on_sample'"
    ):
        group.add(Wrong())
    with pytest.raises(CallbackError, match="declare it with hooks="):
        CallbackGroup([Saver()])
    with pytest.raises(TypeError, match="has no on_sample"):
        CallbackGroup().view(Sampling)


def test_a_subclass_may_override_a_hook():
    class Twice(CallbackGroup):
        def on_before_forward(self, iteration=0):
            super().on_before_forward(iteration)
            super().on_before_forward(iteration)

    group = Twice([Counter()])
    group.on_before_forward()
    assert group["Counter"].count == 2
    assert list(inspect.signature(group.on_train_start).parameters) == ["model", "iteration"]


def test_the_group_keeps_the_run_current():
    runs, run = [], Run(max_iter=9)
    group = CallbackGroup([type("A", (), {"on_attach": lambda self, run: runs.append(run)})()], run)
    group.on_load_checkpoint_end(None, 5, "there")
    assert (runs, run.iteration, run.last_checkpoint) == ([run], 5, "there")
    group.on_training_step_end(None, None, None, None, 6)
    group.on_before_forward()
    group.on_save_checkpoint_success(2)
    assert (run.iteration, run.rank, run.world_size) == (6, 0, 1)


def test_requests_are_reported_once_and_blocks_until_all_are_lifted():
    run, first, second = Run(), Counter(), Counter()
    run.request_stop()
    run.request_checkpoint()
    for blocker in (first, second, first):
        run.block_ephemeral_checkpoints(blocker)
    assert run.poll() == corehooks.Requests(True, True, True)
    run.unblock_ephemeral_checkpoints(first)
    assert run.poll() == corehooks.Requests(ephemeral_blocked=True)
    run.unblock_ephemeral_checkpoints(second)
    assert run.poll() == corehooks.Requests()
    assert not run.poll()


def test_adding_callbacks_one_by_one_examines_and_compiles_each_a_fixed_number_of_times():
    class Counted:
        looks = 0

        @property
        def priority(self):
            Counted.looks += 1
            return 0

        def on_before_forward(self, iteration):
            calls.append(self)

    group, calls, looks = CallbackGroup(), [], []
    with mock.patch("corehooks.core._group.compile_hook", wraps=compile_hook) as compiling:
        for _ in range(2):
            for _ in range(250):
                group.add(Counted())
            looks.append(Counted.looks)
        group.on_before_forward()
    assert (looks[1], len(calls)) == (2 * looks[0], 500)
    assert sum(len(call.args[1]) for call in compiling.call_args_list) < 2 * 500


def test_hooks_that_a_class_declares_need_not_be_declared_again():
    @corehooks.callback(hooks=Sampling)
    class Marked:
        def on_sample(self, images, step=7):
            seen.append(images)

    class Unmarked:
        def on_sample(self, images, step=7):
            seen.append(step)

    seen, late = [], CallbackGroup([Counter()])
    late.add(Marked())
    for group in (corehooks.Trainer([Unmarked(), Marked()], max_iter=1).callbacks, late):
        group.view(Sampling).on_sample("x")
    assert seen == [7, "x", "x"]
    exercise(Marked)


def test_iteration_may_be_called_step():
    class Counter:
        def on_train_start(self, model, step):
            seen.append(step)

    seen, group = [], CallbackGroup([Counter()])
    group.on_train_start(None, 3)
    assert seen == [3]
