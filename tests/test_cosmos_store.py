"""CosmosBridge where Cosmos saves to an object store, here an S3 server on loopback.

The bridge gets the calls and the config of cosmos-framework's distributed checkpointer.
"""

import json
import shutil
from types import SimpleNamespace

import fsspec
import pytest

from corehooks import CheckpointError
from corehooks.bridges.cosmos import CosmosBridge
from corehooks.bridges.cosmos._layout import Layout
from corehooks.callbacks import EMACallback
from tests import s3
from tests.helpers import assert_same, perturb, sgd, small_model

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server():
    with s3.serving() as server:
        server.make_bucket("bucket")
        yield server


def bridge_of(folder, server, name):
    credentials = folder / "credentials.json"
    keys = {"aws_access_key_id": "cosmos", "aws_secret_access_key": "dummy"}
    credentials.write_text(json.dumps({**keys, "endpoint_url": server.endpoint}))
    store = SimpleNamespace(enabled=True, bucket="bucket", credentials=str(credentials))
    bridge = CosmosBridge({"ema": EMACallback(0.5)})
    bridge.config = SimpleNamespace(
        job=SimpleNamespace(path=name, path_local=folder / "local"),
        checkpoint=SimpleNamespace(
            type="distributed", save_to_object_store=store, load_from_object_store=store
        ),
    )
    return bridge


def step_and_save(bridge):
    bridge.on_train_start(model := small_model())
    bridge.on_before_optimizer_step(model, optimizer := sgd(model), None, None)
    perturb(model)
    bridge.on_before_zero_grad(model, optimizer, None)
    bridge.on_save_checkpoint_start(model, 1)
    bridge.on_save_checkpoint_success(1)
    bridge.on_app_end()
    return bridge.callbacks.state_dict(), bridge.callbacks.run.last_checkpoint


def resume(bridge, path):
    bridge.on_load_checkpoint_end(small_model(), 1, path)
    return bridge.callbacks.state_dict()


def test_the_state_lies_beside_the_checkpoint_and_resumes_on_another_machine(tmp_path, server):
    state, path = step_and_save(bridge_of(tmp_path, server, "first"))
    assert path == "s3://bucket/first/checkpoints/iter_000000001"
    assert not (tmp_path / "local").exists()
    for job in ("first", "another"):
        assert_same(resume(bridge_of(tmp_path, server, job), path), state)
    assert {request.key for request, _ in server.log if "first" in request.path} == {"cosmos"}


@pytest.mark.parametrize("lacking", ["s3fs", "the right to write"])
def test_a_store_out_of_reach_is_refused_at_the_start(tmp_path, server, monkeypatch, lacking):
    def without_s3fs(protocol):
        raise ImportError

    bridge = bridge_of(tmp_path, server, "second")
    with monkeypatch.context() as patch:
        if lacking == "s3fs":
            patch.setattr(fsspec, "get_filesystem_class", without_s3fs)
        else:
            patch.setattr(server, "fault", lambda request: request.method == "PUT" and "refuse")
        with pytest.raises(CheckpointError, match=r"cannot go to s3:.*(install s3fs|Denied)"):
            bridge.on_train_start(small_model())


def test_state_that_a_release_left_on_the_machine_is_still_found(tmp_path, server, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Layout, "writable_state_folder", lambda layout, run: layout._local_folder())
        state, path = step_and_save(bridge_of(tmp_path, server, "second"))
    assert_same(resume(bridge_of(tmp_path, server, "second"), path), state)
    shutil.rmtree(tmp_path / "local")
    with pytest.warns(UserWarning, match="no saved state"):
        resume(bridge_of(tmp_path, server, "second"), path)
