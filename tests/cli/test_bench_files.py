"""`corehooks bench` on a model as people have it on disk."""

import argparse
import json
import os

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from corehooks.cli import main
from corehooks.cli._bench import cases, files, measure

SHARDS = [{"layers.0.weight": torch.ones(3, 4)}, {"layers.1.weight": torch.ones(5, 4).bfloat16()}]
WHOLE = SHARDS[0] | SHARDS[1]
POINTER = "version https://git-lfs.github.com/spec/v1"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(measure, "_SAMPLE_SECONDS", 0)
    monkeypatch.setattr(cases, "STANDARD", [cases.update])


def trained_in(*arguments):
    assert main(["bench", *map(str, arguments), "--json", "out/figures.json"]) == 0
    with open("out/figures.json") as file:
        return json.load(file)["trained_parameters"]


def save(state, name):
    (save_file if name.endswith(".safetensors") else torch.save)(state, name)


def save_shards(name):
    stem, suffix = os.path.splitext(name)
    shards = [f"{stem}-0000{number}-of-00002{suffix}" for number in (1, 2)]
    places = {}
    for state, shard in zip(SHARDS, shards, strict=True):
        save(state, shard)
        places |= dict.fromkeys(state, shard)
    with open(f"{name}.index.json", "w") as file:
        json.dump({"metadata": {}, "weight_map": places}, file)
    return shards


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_shards_by_their_folder_their_index_or_their_names(tmp_path, name):
    shards = save_shards(name)
    save({"under.another.name": torch.ones(99)}, "consolidated" + os.path.splitext(name)[1])
    assert trained_in(tmp_path) == trained_in(f"{name}.index.json") == trained_in(*shards) == 32


@pytest.mark.parametrize(
    "names",
    [
        ["model.safetensors", "pytorch_model.bin"],
        ["pytorch_model.bin"],
        ["adapter_model.safetensors"],
        ["diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.fp16.safetensors"],
        ["consolidated.safetensors"],
        ["model.pt"],
    ],
)
def test_of_a_folder_only_the_weights_count_and_only_once(tmp_path, names):
    for name in names:
        save(WHOLE, name)
        (tmp_path / f"._{name}").write_text("From macOS")
    torch.save({"exp_avg": torch.ones(99)}, "optimizer.pt")
    torch.save(argparse.Namespace(lr=1), "training_args.bin")
    (tmp_path / "config.json").write_text("{}")
    assert trained_in(".") == 32


@pytest.mark.parametrize("key", [None, "state_dict", "model_state_dict", "model", "module"])
def test_a_state_dict_alone_or_in_a_checkpoint(key):
    checkpoint = {key: WHOLE, "loss": torch.ones(()), "args": argparse.Namespace(lr=1)}
    torch.save(checkpoint if key else WHOLE, "run 12:30.pt")
    assert trained_in("run 12:30.pt") == 32


@pytest.mark.parametrize("is_zip", [True, False])
def test_tied_weights_count_once_and_views_of_one_buffer_each(tmp_path, is_zip):
    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 5, bias=False), nn.BatchNorm1d(3))
    model[1].weight = model[0].weight
    state = model.state_dict() | dict(zip("ab", torch.ones(2, 7), strict=True))
    torch.save(state, "model.bin", _use_new_zipfile_serialization=is_zip)
    assert trained_in("model.bin") == 20 + 6 + 14
    assert files.layout_of([tmp_path / "model.bin"]).keys() == state.keys()


def test_of_a_safetensors_file_only_the_header_is_read(tmp_path):
    state = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5)).state_dict()
    state |= {"training": torch.ones(7).bfloat16(), "packed": torch.ones(9, dtype=torch.int8)}
    save_file(state, file := tmp_path / "model.safetensors", {"format": "pt"})
    file.write_bytes(file.read_bytes()[: -sum(each.nbytes for each in state.values())])
    assert trained_in(file) == 20 + 10 + 7


def test_a_tensors_name_may_begin_with_that_of_another():
    state = {"weight": torch.ones(8, dtype=torch.uint8), "weight.absmax": torch.ones(2)}
    save_file(state, "model.safetensors")
    assert trained_in("model.safetensors") == 2


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)


@pytest.mark.parametrize("is_zip", [True, False])
def test_no_code_in_a_file_runs(tmp_path, is_zip):
    torch.save(MakesAFolder(), "model.pt", _use_new_zipfile_serialization=is_zip)
    assert main(["bench", "model.pt"]) == 2
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("gone.safetensors", "No such file"),
        ("gone.pt", "No such file"),
        ("model.safetensors.index.json", "No such file or directory: 'model-00002-of-00002"),
        ("pointer.safetensors", "Git LFS"),
        ("pointer.bin", "Git LFS"),
        ("cut.pt", "unfinished download"),
        ("empty.pt", "unfinished download"),
        ("config.json", "no shard index"),
        ("folder", "holds no weights"),
        ("module.pt", "torch.save(model.state_dict())"),
        ("tensor.pt", "holds no weights"),
        ("optimizer.pt", "holds no weights"),
        ("integers.pt", "no parameter that is trained"),
        ("model.gguf", "MODEL must be"),
    ],
)
def test_a_file_that_makes_no_model_gets_one_line(tmp_path, capsys, target, message):
    os.remove(save_shards("model.safetensors")[1])
    texts = {"pointer.safetensors": POINTER, "pointer.bin": POINTER, "empty.pt": ""}
    for name, text in (texts | {"config.json": "{}", "model.gguf": "GGUF"}).items():
        (tmp_path / name).write_text(text)
    (tmp_path / "folder").mkdir()
    torch.save(module := nn.Linear(2, 2), "module.pt")
    (tmp_path / "cut.pt").write_bytes((tmp_path / "module.pt").read_bytes()[:500])
    torch.save(torch.ones(3), "tensor.pt")
    torch.save(torch.optim.AdamW(module.parameters()).state_dict(), "optimizer.pt")
    torch.save({"ids": torch.arange(3)}, "integers.pt")
    assert main(["bench", target]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
