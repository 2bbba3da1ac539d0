"""cosmos-predict2's own text-to-image model, made tiny and run on a CPU.

Stand-ins replace the packages that need a GPU, and the pretrained tokenizer.
"""

import copy
import sys
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import attrs
import torch
from imaginaire.lazy_config import PLACEHOLDER, LazyCall as L
from torch import nn
from torch.overrides import TorchFunctionMode

_ABSENT = """apex apex.multi_tensor_apply megatron megatron.core qwen_vl_utils transformer_engine
transformer_engine.pytorch transformer_engine.pytorch.attention torchvision
imaginaire.auxiliary.text_encoder imaginaire.utils.graph torchvision.transforms"""


class OnTheCPU(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        def moved(value):
            is_device = isinstance(value, str | torch.device)
            return "cpu" if is_device and str(value) == "cuda" else value

        if function is torch.Tensor.cuda:
            return args[0]
        result = function(*map(moved, args), **{k: moved(v) for k, v in (kwargs or {}).items()})
        return result.clone() if function is torch.Tensor.cpu else result  # As from a GPU.


class Tokenizer(nn.Module):
    latent_ch = 3

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))  # Neither is in Cosmos's checkpoint.
        self.register_buffer("mean", torch.zeros(()))

    def encode(self, images):
        return images * self.scale - self.mean


class Attention(nn.Module):
    def __init__(self, *sizes, **options):
        super().__init__()

    def forward(self, *tensors, **options):
        heads_first = (each.transpose(1, 2) for each in tensors)
        return nn.functional.scaled_dot_product_attention(*heads_first).transpose(1, 2).flatten(2)

    def set_context_parallel_group(self, *arguments): ...


@contextmanager
def without_a_gpu():
    absent = {name: mock.MagicMock() for name in _ABSENT.split()}
    absent["megatron.core"].parallel_state.is_initialized.return_value = False
    absent["transformer_engine"].pytorch.RMSNorm = nn.RMSNorm
    attention = absent["transformer_engine.pytorch.attention"]
    attention.DotProductAttention = Attention
    attention.apply_rotary_pos_emb = lambda x, *_, **__: x
    absent["imaginaire.auxiliary.text_encoder"].get_cosmos_text_encoder.return_value = None
    absent["torchvision"].transforms.functional.resize = lambda mask, *_, **__: mask
    import cosmos_predict2.schedulers.rectified_flow_scheduler  # noqa: F401  Its diffusers must not see those.

    sys.modules.update(absent)
    try:
        import cosmos_predict2.models.text2image_model as module
    finally:
        for name in absent:
            del sys.modules[name]
    make_mesh = module.init_device_mesh
    on_the_cpu = mock.patch.object(
        module, "init_device_mesh", lambda _, *args, **kwargs: make_mesh("cpu", *args, **kwargs)
    )
    with OnTheCPU(), on_the_cpu, mock.patch("torch.cuda.Stream"):
        yield


def tiny_model(folder, ema=False, **settings):
    """Call this, and train, inside `without_a_gpu`."""
    from cosmos_predict2.configs.base import config_text2image
    from cosmos_predict2.models import text2image_model as module
    from imaginaire.lazy_config import instantiate

    shipped = config_text2image.get_cosmos_predict2_text2image_pipeline(model_size="0.6B")
    net = copy.deepcopy(shipped.net)
    net.update(in_channels=3, out_channels=3, model_channels=24, num_blocks=1, num_heads=2)
    net.update(crossattn_emb_channels=4, adaln_lora_dim=4)
    net.update(max_img_h=4, max_img_w=4, max_frames=2)
    torch.manual_seed(0)
    folder.mkdir(parents=True, exist_ok=True)
    start = folder / f"pretrained-{torch.distributed.get_rank() if settings else 0}.pt"
    torch.save(instantiate(net).state_dict(prefix="net."), start)
    pipe = attrs.evolve(
        shipped,
        net=net,
        state_ch=3,
        tokenizer=L(Tokenizer)(),
        ema=SimpleNamespace(enabled=ema, rate=0.1, iteration_shift=0),
        guardrail_config=SimpleNamespace(enabled=False),
    )
    manager = module.Predict2ModelManagerConfig(dit_path=str(start))
    config = module.Predict2Text2ImageModelConfig(
        pipe_config=pipe, model_manager_config=manager, **settings
    )
    return module.Predict2Text2ImageModel(config)


def optimizer_and_scheduler(make):
    """Entries of Cosmos's config, for `make(parameters)`."""
    return {
        "optimizer": L(lambda model: make([p for p in model.parameters() if p.requires_grad]))(
            model=PLACEHOLDER
        ),
        "scheduler": {"_target_": "tests.bridges.predict2.Constant"},
    }


class Constant:
    def schedule(self, step):
        return 1.0


def images():
    draw = torch.Generator().manual_seed(0)
    batch = {
        "images": torch.randn(2, 3, 4, 4, generator=draw),
        "t5_text_embeddings": torch.randn(2, 2, 4, generator=draw),
        "fps": torch.full([2], 16),
        "padding_mask": torch.zeros(2, 1, 4, 4),
    }
    return [{name: t.bfloat16() if t.is_floating_point() else t for name, t in batch.items()}]
