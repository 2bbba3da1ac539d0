"""No secret of a configuration reaches a logger."""

from argparse import Namespace
from dataclasses import dataclass
from pathlib import PurePosixPath

import pytest
from omegaconf import OmegaConf

from corehooks.callbacks._redacting import redacted


@dataclass
class Holder:
    inner: object


@pytest.fixture(autouse=True)
def _environment(monkeypatch):
    for name, value in {"HUB": "s3cr3t-one", "HF_TOKEN": "s3cr3t-two", "NODES": "1"}.items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize(
    "secret",
    [
        lambda: OmegaConf.create({"a": "${oc.env:HUB}", "b": ["Bearer ${a}"]}),
        lambda: OmegaConf.create({"a": "${oc.env:HUB}", "part": {"b": "${a}"}}).part,
        lambda: {"login": "s3cr3t-two"},
        lambda: {"api_key": "s3cr3t", "db": {"password": "s3cr3t"}},
        lambda: {"note": "see s3://me:s3cr3t@bucket/run and https://host/a?sig=s3cr3t"},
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
    shown = redacted(OmegaConf.create({**config, "nodes": "${oc.env:NODES}"}))
    assert shown == {**config, "copy": 0.1, "nodes": "${oc.env:NODES}"}
