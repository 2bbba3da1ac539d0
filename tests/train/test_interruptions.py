"""Signals, children and other jobs, as seen from within one process."""

import errno
import multiprocessing
import os
import shutil
import signal
import threading

import pytest

from corehooks import CheckpointError, FunctionCallback, Trainer, read_weights
from corehooks._checkpoint import folders
from corehooks.callbacks import EarlyStoppingCallback
from corehooks.testing import Recorder
from tests.helpers import ROOT, assert_same, batches, mse, sgd, small_model
from tests.train.programs import job
from tests.train.short_runs import fit, saved


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return job.train(tmp_path_factory.mktemp("unbroken"))


@pytest.mark.parametrize("async_save", [False, True])
@pytest.mark.parametrize(
    ("hook", "priority"),
    [
        ("on_validation_start", 9999),  # Before the average is swapped in,
        ("on_validation_step_end", 0),  # while it is,
        ("on_validation_end", -9999),  # and after.
        ("on_save_checkpoint_start", 0),
        ("on_save_checkpoint", 0),
        ("on_save_checkpoint_end", 0),
        ("on_save_checkpoint_success", 0),
    ],
)
def test_a_signal_in_validation_a_swap_or_a_save(tmp_path, unbroken, hook, priority, async_save):
    sender = FunctionCallback(**{hook: lambda: signal.raise_signal(signal.SIGUSR1)})
    sender.priority = priority
    settings = {"save_iter": 2, "async_save": async_save, "signals": ["SIGTERM", "usr1"]}
    with pytest.warns(UserWarning, match="SIGUSR1 ended training"):
        stopped = job.train(tmp_path, sender, **settings)
    assert stopped["interrupted"]
    assert saved(tmp_path)[-1] == str(stopped["iteration"])
    assert signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL
    assert_same(job.train(tmp_path, seed=1), unbroken)


@pytest.mark.parametrize("name", ["SIGKILL", "SIGTREM", 999])
def test_a_signal_that_cannot_be_caught_is_refused(name):
    with pytest.raises(ValueError, match="can be caught"):
        Trainer(max_iter=1, signals=name)


def test_a_forked_child_still_dies_of_sigterm(tmp_path):
    codes = []

    def fork():
        child = multiprocessing.get_context("fork").Process(target=threading.Event().wait, args=[9])
        child.start()
        child.terminate()  # As a Pool does when it closes.
        child.join()
        codes.append(child.exitcode)

    assert not fit(tmp_path, FunctionCallback(on_training_step_end=fork)).interrupted
    assert codes == [-signal.SIGTERM] * 4


@pytest.mark.parametrize(
    "late",
    [
        FunctionCallback(on_train_end=lambda run: run.request_stop()),
        FunctionCallback(on_app_end=lambda run: run.request_stop()),
        EarlyStoppingCallback("train/loss", patience=2),  # Its last row comes at the end.
    ],
)
def test_a_request_after_the_last_poll_does_not_reach_the_next_fit(late):
    trainer = Trainer([late], max_iter=25)
    for _ in range(2):
        trainer.fit(small_model(), sgd, batches(), step=lambda *given: mse(*given) * 0)
        assert trainer.run.iteration == 25


def test_ctrl_c_while_waiting_for_a_save_reports_it_only_once_it_exists(tmp_path, monkeypatch):
    publish, existed = folders.commit, []

    def interrupted(*arguments):
        threading.Event().wait(0.1)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        threading.Event().wait(0.1)
        publish(*arguments)

    def success(run):
        existed.append(os.path.exists(run.last_checkpoint))

    monkeypatch.setattr(folders, "commit", interrupted)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            fit(
                tmp_path,
                FunctionCallback(on_save_checkpoint_success=success),
                save_iter=1,
                async_save=True,
            )
    finally:
        signal.signal(signal.SIGINT, handler)
    assert (existed, saved(tmp_path)) == ([True], ["1"])


def test_a_second_job_is_refused_before_it_touches_anything(tmp_path):
    second = Recorder()

    def start_another():
        (partial := tmp_path / ".corehooks-partial-step-00000009").mkdir(exist_ok=True)
        with pytest.raises(CheckpointError, match="Another job is using"):
            fit(tmp_path, second)
        assert partial.exists()

    fit(tmp_path, FunctionCallback(on_training_step_end=start_another))
    assert second.hooks == ["on_attach"] * 4
    assert os.listdir(tmp_path) == ["step-00000004"]


def test_a_file_system_without_locks_gets_a_warning(tmp_path, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", refuse)
    with pytest.warns(UserWarning, match="has no locks"):
        fit(tmp_path)
    assert saved(tmp_path) == ["4"]


def test_a_mount_without_rename_or_locks_gives_the_folder_to_the_newer_job(tmp_path, monkeypatch):
    def refuse(*arguments, **keywords):
        raise OSError(errno.ENOSYS, "Function not implemented")

    def start_another(iteration):
        if iteration == 3:
            fit(tmp_path, model=newer, max_iter=5, save_iter=1, keep_last=2)

    for name in ("fcntl.flock", "os.rename", "os.replace", "os.link"):
        monkeypatch.setattr(name, refuse)
    newer = small_model()
    with (
        pytest.warns(UserWarning, match="has no locks"),
        pytest.raises(CheckpointError, match="Another job has taken over"),
    ):
        fit(tmp_path, FunctionCallback(on_training_step_end=start_another), save_iter=1)
    assert sorted(os.listdir(tmp_path)) == ["step-00000004", "step-00000005"]
    assert_same(read_weights(tmp_path), dict(newer.state_dict()))


def test_a_kill_before_any_change_to_the_folder_loses_nothing(tmp_path, monkeypatch):
    """Copies the folder at each such moment of a save and a deletion, and resumes from each."""
    run, copies = tmp_path / "run", []

    def copying_before(function):
        def copy_and_call(*arguments, **keywords):
            copies.append(shutil.copytree(run, tmp_path / str(len(copies))))
            return function(*arguments, **keywords)

        return copy_and_call

    fit(run, model=(first := small_model()), max_iter=1)
    with monkeypatch.context() as patch:
        for name in ("fsync", "unlink", "rmdir"):
            patch.setattr(os, name, copying_before(getattr(os, name)))
        fit(run, model=(second := small_model()), max_iter=2, keep_last=1)
    # The kill may also come while the manifest is being written.
    committing = next(copy for copy in copies if (copy / "step-00000002/corehooks.json").exists())
    copies.append(torn := shutil.copytree(committing, tmp_path / "torn"))
    os.truncate(torn / "step-00000002/corehooks.json", 100)
    steps = []
    for copy in copies:
        exported = read_weights(copy)
        steps.append(fit(copy, model=(model := small_model()), max_iter=0).run.iteration)
        for weights in (exported, dict(model.state_dict())):
            assert_same(weights, dict((first, second)[steps[-1] - 1].state_dict()))
        assert [len(list(path.rglob("*"))) for path in copy.iterdir()] in ([5], [5, 5])
    assert (steps[0], steps[-2], steps[-1]) == (1, 2, 1)
    assert steps[:-1] == sorted(steps[:-1])


def test_what_format_2_left_is_swept_or_pruned_and_an_empty_folder_is_passed_over(tmp_path):
    fit(tmp_path, max_iter=5)
    shutil.copytree(ROOT / "tests/formats/2/plain", tmp_path, dirs_exist_ok=True)
    shutil.copytree(tmp_path / "step-00000004", tmp_path / ".corehooks-partial-step-00000006")
    (tmp_path / "step-00000009/data-0123456789ab").mkdir(parents=True)
    assert read_weights(tmp_path)
    fit(tmp_path, max_iter=6, keep_last=1)
    assert saved(tmp_path) == ["6", "9"]
