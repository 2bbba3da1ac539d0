"""A user's file, for `corehooks bench`."""

NET = """
import torch
from torch import nn

def build():
    model = nn.Sequential(
        nn.Embedding(50, 8), nn.Conv2d(8, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Linear(8, 50)
    ).to(memory_format=torch.channels_last)
    model[4].weight = model[0].weight
    model[1].bias.requires_grad_(False)
    return model

def with_real_values():
    return nn.Linear(int(torch.tensor(3).item()), 1)

def huge():
    return nn.Sequential(*(nn.Linear(2**15, 2**15) for _ in range(500)))

def adapter_on_a_huge_base():
    return nn.Sequential(huge().requires_grad_(False), nn.Linear(3, 1))

def frozen():
    return build().requires_grad_(False)

def needs_arguments(width): ...

def no_model():
    return 3
"""
TRAINED = 50 * 8 + 4 * 8 * 9 + 2 * 4 + 50
