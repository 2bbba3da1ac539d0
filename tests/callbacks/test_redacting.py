"""No secret of a configuration reaches a logger."""

from argparse import Namespace
from dataclasses import dataclass
from functools import partial
from pathlib import PurePosixPath

import pytest
from omegaconf import OmegaConf

from corehooks.callbacks._redacting import redacted


@dataclass
class Holder:
    inner: object


@pytest.fixture(autouse=True)
def _environment(monkeypatch):
    variables = {"HUB": "s3cr3t-one", "HF_TOKEN": "s3cr3t-two", "NODES": "1"}
    variables |= {"DB_PASS": "s3cr3t-three", "GITHUB_PAT": "s3cr3t-four"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize(
    "secret",
    [
        lambda: OmegaConf.create({"a": "${oc.env:HUB}", "b": ["Bearer ${a}"]}),
        lambda: OmegaConf.create({"a": "${oc.env:HUB}", "part": {"b": "${a}"}}).part,
        lambda: {"login": "s3cr3t-two"},
        lambda: {"api_key": "s3cr3t", "db": {"password": "s3cr3t"}},
        lambda: {"note": "see s3://me:s3cr3t@bucket/run and https://host/a?sig=s3cr3t"},
        lambda: {"db": "s3cr3t-three", "git": "s3cr3t-four"},
        lambda: {"wandb_key": "s3cr3t" * 6, "github_token": "ghp_" + "s3cr3t" * 6},
        lambda: {"args": Namespace(token="s3cr3t"), "call": partial(print, api_key="a s3cr3t")},
        lambda: {"command": ["run", "--hf-token=s3cr3t", "--password", "s3cr3t"]},
        lambda: {"command": "run --api_key s3cr3t"},
        lambda: {"data": PurePosixPath("s3://me:s3cr3t@bucket/run")},
        lambda: {"mix": {"https://me:s3cr3t@host/a": 0.5}},
        lambda: {"path": PurePosixPath("/data/s3cr3t-two")},
    ],
)
@pytest.mark.parametrize("wrap", [lambda x: x, Holder, lambda x: Namespace(a=[Holder(x)])])
def test_a_secret_is_hidden_wherever_it_lies(secret, wrap):
    shown = redacted(wrap(secret()))
    assert shown
    assert "s3cr3t" not in str(shown)


def test_all_else_stays():
    config = {"lr": 0.1, "copy": "${lr}", "eos_token": "</s>", "text": "Why? a:/b v1", "none": None}
    config |= {"image_key": "observation.images.top", "pad_token": "<|finetune_right_pad_id|>"}
    shown = redacted(OmegaConf.create({**config, "nodes": "${oc.env:NODES}"}))
    assert shown == {**config, "copy": 0.1, "nodes": "${oc.env:NODES}"}
