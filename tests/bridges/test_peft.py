"""From a checkpoint of a peft model to an averaged adapter that peft loads."""

import shutil

import peft
import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer

import corehooks
from corehooks import CheckpointError, FusedAdamW, read_weights
from corehooks.bridges.hf import HFBridge
from corehooks.callbacks import EMACallback
from corehooks.cli import main
from tests.bridges.in_hf import arguments
from tests.helpers import assert_same, cloned

TOKENS = torch.randint(32, (16, 8), generator=torch.Generator().manual_seed(0))
TASK = {"task_type": "CAUSAL_LM"}


def lora(**options):
    return peft.LoraConfig(target_modules=["q_proj"], **TASK, **options)


def base():
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    return LlamaForCausalLM(LlamaConfig(num_attention_heads=2, **sizes))


def train(folder, model, **given):
    data = [{"input_ids": row, "labels": row} for row in TOKENS]
    args, averaging = (
        arguments(folder, max_steps=3, eval_strategy="no"),
        EMACallback(0.5, apply_at_end=False),
    )
    Trainer(model, args, train_dataset=data, callbacks=[HFBridge([averaging])], **given).train()
    return averaging.ema


@pytest.mark.parametrize(
    ("config", "name"),
    [
        (lora(), "default"),
        (lora(use_dora=True, modules_to_save=["lm_head"]), "default"),
        (lora(use_dora=True, modules_to_save=["lm_head"]), "mine"),
        (lora(trainable_token_indices=[1, 2]), "0"),  # A layer has that name too.
        (peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[], **TASK), "default"),
        (peft.PromptTuningConfig(num_virtual_tokens=2, **TASK), "default"),
        (peft.PrefixTuningConfig(num_virtual_tokens=2, **TASK), "mine"),
    ],
)
def test_an_exported_adapter_gives_the_averages_outputs(tmp_path, config, name):
    ema = train(tmp_path, model := peft.get_peft_model(base(), config, name))
    checkpoint, out = tmp_path / "checkpoint-3", tmp_path / "averaged"
    assert main(["export", str(checkpoint), str(out / "adapter_model.safetensors"), "--ema"]) == 0
    shutil.copy(next(checkpoint.rglob("adapter_config.json")), out)
    found = peft.PeftModel.from_pretrained(base(), out).eval()(input_ids=TOKENS).logits
    assert not torch.allclose(found, model.eval()(input_ids=TOKENS).logits)
    with ema.swapped():
        assert_same(found, model(input_ids=TOKENS).logits)


def test_one_of_several_adapters_is_chosen_by_its_folder(tmp_path):
    model = peft.get_peft_model(base(), lora())
    model.add_adapter("mine", lora())
    model.set_adapter("mine")
    with train(tmp_path, model).swapped():
        expected = cloned(peft.get_peft_model_state_dict(model, adapter_name="mine"))
    assert_same(read_weights(tmp_path / "checkpoint-3/mine", 0), expected)
    with pytest.raises(CheckpointError, match="name the folder of the one that trained"):
        read_weights(tmp_path, 0)


def test_the_masters_of_an_adapter(tmp_path):
    model = peft.get_peft_model(base(), lora(use_dora=True), "mine").bfloat16()
    train(tmp_path, model, optimizer_cls_and_kwargs=(FusedAdamW, {"lr": 0.05}))
    masters, raw = read_weights(tmp_path, masters=True), read_weights(tmp_path)
    assert {master.dtype for master in masters.values()} == {torch.float32}
    assert_same({name: master.bfloat16() for name, master in masters.items()}, raw)


def test_prompts_that_a_network_computes_are_refused(tmp_path):
    config = peft.PromptEncoderConfig(num_virtual_tokens=2, encoder_hidden_size=8, **TASK)
    train(tmp_path, peft.get_peft_model(base(), config))
    with pytest.raises(CheckpointError, match="another form"):
        read_weights(tmp_path, 0)


def test_our_trainer_leaves_a_frozen_encoder_inside_the_base_in_eval_mode():
    (pretrained := base()).encoder = base()
    config = peft.LoraConfig(target_modules=r"model\..*q_proj", **TASK)
    model = peft.get_peft_model(pretrained.eval(), config)
    corehooks.Trainer(max_iter=1).fit(
        model, FusedAdamW, [TOKENS], step=lambda model, x: model(input_ids=x, labels=x).loss
    )
    assert all(part.training for part in pretrained.model.modules())
    assert not any(part.training for part in pretrained.encoder.modules())


def test_merging_the_averaged_network_does_not_change_the_base_that_trains():
    model = peft.get_peft_model(base(), lora(init_lora_weights=False))
    ema, before = corehooks.EMA(model, 0.5), cloned(model.state_dict())
    ema.update()
    with pytest.raises(RuntimeError, match="merge"):
        ema.module().merge_and_unload()
    assert_same(cloned(model.state_dict()), before)
