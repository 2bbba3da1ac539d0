import html
import io
import random
import re
import shutil
import warnings

import numpy as np
import pytest
import torch
from torch import nn

from corehooks import CallbackGroup, FunctionCallback, FusedAdamW, Trainer
from corehooks.callbacks import (
    EMACallback,
    EMASnapshotCallback,
    SamplingCallback,
    TensorBoardCallback,
    WandBCallback,
)
from corehooks.testing import Recorder, exercise
from tests.callbacks.wandb_files import history
from tests.helpers import assert_same, batches, cloned, mse, sgd, small_model

TEXT = "# *not* <b>bold</b> &amp; `code`\n```\n  naïve __init__ [a](b)"
IMAGES = torch.tensor([64, 127, 200.0]).div(255).expand(2, 3, 2, 3)


def noisy_model(dtype=torch.float32):
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.5), small_model(), nn.Dropout(0.5))
    model[3].eval()
    return model.to(dtype)


def media_of(recorder):
    return {call["iteration"]: call["media"] for call in recorder.arguments_of("on_log_media")}


def fit(*callbacks, **settings):
    Trainer(callbacks, **{"max_iter": 2, **settings}).fit(small_model(), sgd, batches(), step=mse)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_average_is_sampled_from_one_seed_and_training_does_not_notice(backend, dtype):
    def sample(model):
        assert not (torch.is_grad_enabled() or any(each.training for each in model.modules()))
        seen.append(cloned(model.state_dict()))
        model(torch.randn(2, 4, dtype=dtype))
        return {"noise": torch.rand(1, 1, 2, 2), "words": f"{random.random()} {np.random.rand()}"}

    def train(*others):
        model, averaging = noisy_model(dtype), EMACallback([0.5, 0.9], apply_at_end=False)
        Trainer([averaging, *others], max_iter=4).fit(
            model,
            FusedAdamW,
            batches(dtype=dtype),
            step=lambda model, batch: mse(model, batch) * (random.random() + np.random.rand()),
        )
        assert [each.training for each in model] == [True, True, True, False]
        return [model.state_dict(), *(averaging.ema.model_state_dict(i) for i in (0, 1))]

    seen, recorder = [], Recorder("on_log_media")
    expected = train()
    assert_same(train(SamplingCallback(sample, 2), recorder), expected)
    assert_same(seen[3:], [{n: t.to(seen[0][n].dtype) for n, t in e.items()} for e in expected])
    media, labels = media_of(recorder), ("raw", "ema", "ema_1")
    assert list(media) == [2, 4]
    assert list(media[4]) == [f"samples/{a}/{b}" for a in labels for b in ("noise", "words")]
    assert_same([*media[2].values(), *media[4].values()], [*media[2].values()][:2] * 6)


def test_an_average_keeps_its_name_and_is_sampled_once_it_has_started(tmp_path):
    recorder, sampling = Recorder("on_log_media"), SamplingCallback(lambda model: "", 2, name="s")
    averages = EMACallback(start_iter=3), EMASnapshotCallback(tmp_path, 9), EMACallback()
    fit(sampling, recorder, *averages, max_iter=4)
    assert [list(each) for each in media_of(recorder).values()] == [
        ["s/raw", "s/ema_1"],
        ["s/raw", "s/ema", "s/ema_1"],
    ]


def test_an_error_in_a_sample_leaves_the_raw_weights():
    def sample(model):
        seen.append(cloned(model.state_dict()))
        return str(1 / (2 - len(seen)))

    seen, model = [], small_model()
    stack = [EMACallback(0.5), SamplingCallback(sample, 1), Recorder("on_log_media")]
    with pytest.raises(ZeroDivisionError):
        Trainer(stack, max_iter=1).fit(model, sgd, batches(), step=mse)
    assert_same(dict(model.state_dict()), seen[0])
    assert model.training


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (None, "'samples/raw' is None"),
        (["text"], "is a list"),
        ({"loss": 1.0}, "'samples/raw/loss' is a float"),
        (np.zeros((1, 3, 2, 2)), "is a ndarray"),
        (torch.zeros(3, 8, 8), r"shape \(3, 8, 8\)"),
        (torch.zeros(1, 8, 8, 3), "shape"),
        (torch.zeros(0, 3, 8, 8), "shape"),
        (torch.zeros(1, 3, 8, 8, dtype=torch.uint8), "torch.uint8"),
    ],
)
def test_anything_else_is_an_error(value, message):
    with pytest.raises((TypeError, ValueError), match=f"{message}.*N x C x H x W"):
        fit(SamplingCallback(lambda model: value, 1), Recorder("on_log_media"))


def test_images_out_of_range_are_clipped_with_a_warning():
    group = CallbackGroup([recorder := Recorder("on_log_media")])
    images = torch.tensor([[[[-1, 0.5, 2, torch.nan]]]], dtype=torch.bfloat16, requires_grad=True)
    with pytest.warns(UserWarning, match="outside of 0 to 1"):
        group.run.record_media("x", images)
    assert_same(media_of(recorder), {0: {"x": torch.tensor([[[[0, 0.5, 1, 0]]]])}})


@pytest.mark.parametrize(
    ("every", "others", "message"),
    [(1, [], "samples will be lost. Add a Tensor"), (3, [Recorder()], "will never sample")],
)
def test_samples_that_nobody_would_see_are_named_at_the_start(every, others, message):
    with warnings.catch_warnings(), pytest.raises(UserWarning, match=message):
        warnings.simplefilter("error")
        fit(SamplingCallback(lambda model: 1 / 0, every), *others)
    with pytest.warns(UserWarning, match="'x' is not logged"):
        CallbackGroup().run.record_media("x", "text")


def test_it_passes_our_own_drill():
    exercise(
        lambda: SamplingCallback(lambda model: str(torch.rand(())), 2),
        make_others=lambda: [EMACallback(), Recorder("on_log_media")],
    )


def sampling():
    return SamplingCallback(lambda m: {"rgb": IMAGES, "grey": IMAGES[:1, :1], "text": TEXT}, 2)


def open_image(file):
    from PIL import Image  # Not at the top: make gpu-check needs this file without the extras.

    return Image.open(file)


def events(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return EventAccumulator(str(folder), {"images": 0}).Reload()


def test_tensorboard_shows_the_pixels_and_the_text_as_they_are(tmp_path):
    from tensorboard.plugin_util import markdown_to_safe_html

    fit(sampling(), TensorBoardCallback(tmp_path))
    for name, copies in (("rgb", 2), ("grey", 1)):
        (event,) = events(tmp_path).Images(f"samples/raw/{name}")
        pixels = np.asarray(open_image(io.BytesIO(event.encoded_image_string)))
        assert (event.step, pixels[1, :, 2].tolist()) == (2, [64, 127, 200] * copies)
    (event,) = events(tmp_path).Tensors("samples/raw/text/text_summary")
    shown = markdown_to_safe_html(event.tensor_proto.string_val[0])
    assert html.unescape(re.fullmatch("(?s)<pre><code>(.*)\n</code></pre>", shown)[1]) == TEXT


@pytest.mark.parametrize("open_already", [False, True])
def test_wandb_stores_the_pixels_and_the_text_as_they_are(tmp_path, offline_wandb, open_already):
    run = offline_wandb.init() if open_already else None
    fit(sampling(), WandBCallback())
    if run:
        run.finish()
    (row,) = [row for row in history(tmp_path) if "samples/raw/text.path" in row]
    (files,) = tmp_path.glob("wandb/offline-run-*/files")
    assert (row["iteration"], len(row["samples/raw/rgb.filenames"])) == (2, 2)
    for name in ("rgb", "grey"):
        image = open_image(files / row[f"samples/raw/{name}.filenames"][0])
        assert np.asarray(image.convert("L"))[1].tolist() == [64, 127, 200]
    page = (files / row["samples/raw/text.path"]).read_text(encoding="utf-8")
    assert html.unescape(re.search("(?s)<pre[^>]*>\n([^<]*)</pre>", page)[1]) == TEXT


def test_tensorboard_hides_repeated_steps_but_nothing_of_the_users_own_writer(tmp_path):
    from tensorboard.backend.event_processing import plugin_event_accumulator as server
    from torch.utils.tensorboard import SummaryWriter

    def run(fail_at):
        def step_end(iteration):
            if iteration == fail_at:
                raise KeyboardInterrupt
            writer.add_scalar("mine", 0, iteration)

        with SummaryWriter(board) as writer:
            stack = FunctionCallback(on_training_step_end=step_end), TensorBoardCallback(board)
            fit(*stack, max_iter=5, logging_iter=1, checkpoint_dir=tmp_path, save_iter=2)

    board = tmp_path / "board"
    with pytest.raises(KeyboardInterrupt):
        run(fail_at=4)
    assert [point.step for point in events(board).Scalars("mine")] == [1, 2, 3]
    run(fail_at=None)
    served = server.EventAccumulator(str(board)).Reload()
    for points in (events(board).Scalars, served.Tensors):
        assert [point.step for point in points("train/loss")] == [1, 2, 3, 4, 5]
        assert [point.step for point in points("mine")][-3:] == [3, 4, 5]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("rows", [1, 40])
def test_a_tensorboard_failure_does_not_end_the_run(tmp_path, rows):
    board = tmp_path / "board"
    with (
        pytest.warns(UserWarning, match="training goes on"),
        CallbackGroup([TensorBoardCallback(board)]) as group,
    ):
        group.on_train_start(None)
        shutil.rmtree(board)
        for step in range(1, rows + 1):
            group.on_log_metrics({"loss": 1.0}, step)
    assert rows == 1 or events(board).Scalars("loss")[-1].step == rows


def test_exercise_feeds_a_logger_of_media():
    class TakesOnlyImages:
        def on_log_media(self, media, iteration=0):
            self.sizes = [value.shape for value in media.values()]

    with pytest.raises(AssertionError, match="'str' object has no attribute 'shape'"):
        exercise(TakesOnlyImages)


def test_a_seed_that_torch_cannot_take_is_refused_at_once():
    with pytest.raises(ValueError, match="below 2"):
        SamplingCallback(str, 1, seed=2**64)
