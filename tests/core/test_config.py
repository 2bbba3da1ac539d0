from dataclasses import dataclass

import pytest
import torch
import yaml
from omegaconf import OmegaConf

from corehooks import CallbackError, CallbackGroup, Run, build_callbacks
from corehooks.callbacks import EMACallback, GradClipCallback, ProgressBarCallback

LOADERS = [yaml.safe_load, OmegaConf.create]


@dataclass
class Named:
    name: str = ""
    rate: "float | None" = None

    def on_app_end(self): ...


@dataclass
class Later:
    enabled: bool = True

    def build(self, run):
        return Named(str(run.max_iter)) if self.enabled else None


def nothing():
    return None


@pytest.mark.parametrize("load", LOADERS)
def test_yaml_as_people_type_it(load):
    text = f"""\
# Windows line ends, comments, anchors and numbers in every spelling.
ema:
  _target_: corehooks.callbacks.EMACallback
  decay: [999e-3, {{_target_: corehooks.PowerDecay, sigma_rel: 5e-2}}]
  start_iter: 1e3
  skip_nonfinite: yes
bar: &bar {{_target_: "corehooks.callbacks:ProgressBarCallback "}}
gone:
unwanted: false
declined: {{_target_: {__name__}.nothing}}
named: {{_target_: {__name__}.Named, name: "1e-3", rate: 1e-3}}
function:
  _target_: corehooks.FunctionCallback
  on_train_start: {{_target_: torch.compile, _partial_: true, backend: eager}}
""".replace("\n", "\r\n")
    built = build_callbacks(load(text))
    assert list(built) == ["ema", "bar", "named", "function"]
    settings = built["ema"].average().settings
    assert (repr(settings.decays), settings.start_iter) == ("(0.999, PowerDecay(0.05))", 1000)
    assert built["named"] == Named("1e-3", 0.001)
    assert isinstance(CallbackGroup(built)["bar"], ProgressBarCallback)


def test_a_list_with_callables_objects_and_interpolation():
    entries = [{"_target_": Named}, None, EMACallback(), {"_target_": Named, "name": "b"}]
    assert list(build_callbacks(entries)) == ["Named", "EMACallback", "Named_2"]
    config = OmegaConf.create(
        {"n": 0.5, "all": [{"_target_": f"{__name__}.Named", "rate": "${n}"}]}
    )
    assert build_callbacks(config.all) == {"Named": Named(rate=0.5)}
    assert build_callbacks(yaml.safe_load("")) == {}


def test_a_builder_is_built_on_attachment():
    built = build_callbacks(
        {"on": {"_target_": Later}, "off": {"_target_": Later, "enabled": False}}
    )
    group = CallbackGroup(built, Run(max_iter=7))
    assert (list(group), group["on"]) == ([Named("7")], Named("7"))


@pytest.mark.parametrize("load", LOADERS)
@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("{target: corehooks.EMA}", "no _target_. Write '_target_' in place of 'target'"),
        ("{decay: 0.9}", "has no _target_"),
        ("corehooks.callbacks.EMACallback", "Write it as"),
        ("{_target_: corehook.EMA}", "no module 'corehook'. Did you mean 'corehooks'"),
        ("{_target_: corehooks.callback.EMACallback}", "no 'EMACallback'"),
        ("{_target_: corehooks.callbacks.EmaCallback}", "Did you mean 'EMACallback'"),
        (
            "{_target_: corehooks.callbacks.EMACallback, decya: 0.9}",
            "'decya'. Did you mean 'decay'",
        ),
        ("{_target_: corehooks.callbacks.EMACallback, decay: 2}", r"must lie in \[0, 1\]"),
        ("{_target_: corehooks.callbacks.EMACallback, decay: '0,9'}", "must be a number"),
        (
            "{_target_: builtins.dict, x: {_target_: corehooks.PowerDecay, sigma: 1}}",
            "x has.*'sigma_rel'",
        ),
        ("{_target_: corehooks.__version__}", "cannot be called"),
        ("{_target_: needs_more.Thing}", "importing needs_more failed.*absent_dependency"),
    ],
)
def test_an_error_names_the_entry_and_the_cure(load, entry, message, tmp_path, monkeypatch):
    (tmp_path / "needs_more.py").write_text("import absent_dependency")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(CallbackError, match=f"Callback 'mine'.*{message}"):
        build_callbacks(load(f"mine: {entry}"))


class Sampler:
    def __init__(self, ema=None):
        self.given = ema

    def on_attach(self, run):
        self.run = run

    def on_train_start(self, model, iteration):
        self.found = self.run.find(EMACallback)


def test_a_sibling_is_the_runs_own_whether_it_is_found_or_interpolated():
    config = OmegaConf.create(f"""
sampler: {{_target_: {__name__}.Sampler, ema: "${{ema}}"}}
ema: {{_target_: corehooks.callbacks.EMACallback, _convert_: all}}
unused: null
""")
    group = CallbackGroup({**build_callbacks(config), "also": None})
    group.on_train_start(torch.nn.Linear(1, 1))
    assert group["sampler"].given is group["sampler"].found is group["ema"]
    assert len(group) == 2
    with pytest.raises(RuntimeError, match=r"built a second time.*run.find"):
        assert EMACallback().ema
    with pytest.raises(LookupError, match="no ProgressBarCallback"):
        group.run.find(ProgressBarCallback)
    group.add(EMACallback())
    with pytest.raises(LookupError, match=r"2 EMACallback.*by its name"):
        group.run.find(EMACallback)


def test_flags_infinity_and_dtypes_as_people_type_them():
    def build(name, arguments):
        return build_callbacks(
            yaml.safe_load(f"[{{_target_: corehooks.callbacks.{name}, {arguments}}}]")
        )

    assert build("GradClipCallback", "max_norm: inf, norm_type: .inf")
    assert build("LowPrecisionCallback", "dtype: BF16")
    with pytest.raises(CallbackError, match="true or false, without quotes"):
        build("NVTXCallback", "synchronize: 'false'")
    with pytest.raises(TypeError, match="must be True or False"):
        EMACallback(skip_nonfinite="false")
    with pytest.raises(TypeError, match=r"write math\.inf"):
        GradClipCallback("inf")
