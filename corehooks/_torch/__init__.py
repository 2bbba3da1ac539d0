"""Helpers for tensors, modules, optimizers, ranks and signals."""
