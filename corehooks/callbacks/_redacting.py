"""A run's configuration as plain values, without the secrets in it."""

from __future__ import annotations

import dataclasses
import os
import re
import sys
from argparse import Namespace
from collections.abc import Mapping
from importlib import import_module
from numbers import Number
from types import SimpleNamespace
from typing import Any

from corehooks._storage._urls import without_secrets

_HIDDEN = "***"
_SECRET_WORD = (
    r"(?:password|passwd|secret|(?:api|access|secret|private)[_-]?key"
    r"|(?:hf|hub|api|auth|access|session|bearer)[_-]?token)"
)
_SECRET_NAME = re.compile(rf"(?i)(^|[_.-]){_SECRET_WORD}$|^token$")
# As in the repr of an object, or in a command line.
_ASSIGNED_SECRET = re.compile(
    rf"""(?i)({_SECRET_WORD}(?:=|['"]: )|--[\w-]{{0,20}}{_SECRET_WORD} +)"""
    r"""(?:'[^']*'|"[^"]*"|[^\s,)]+)"""
)
# Names such as eos_token and image_key are as common, so these go by their value too.
_DOUBTFUL_NAME = re.compile(r"(?i)(token|key|auth|pass|credentials?)$")
_CREDENTIAL = re.compile(r"[A-Za-z0-9]{20}")
_SECRET_VARIABLE = re.compile(r"(?i)TOKEN|KEY|SECRET|PASSW|CREDENTIAL|(^|_)(PASS|PAT|AUTH)$")
_FROM_ENVIRONMENT = re.compile(r"\$\{\s*(?:oc\.)?env:\s*['\"]?(\w*)")
_URL = re.compile(r"(?<![\w+.-])[\w+.-]+:/\S+")  # A Path keeps only one of the slashes.
_SHORTEST_SECRET = 6  # A shorter value, such as "1", would be found in all kinds of text.


def redacted(config: Any) -> dict[str, Any]:
    """Hides URLs' passwords, values under names such as api_key, and those of the environment."""
    variables = {name for name in os.environ if _SECRET_VARIABLE.search(name)}
    values = _plain(config, variables)
    if not isinstance(values, dict):
        values = _plain({} if config is None else _public_fields(config), variables)
    secrets = {os.environ.get(name, "") for name in variables}
    long_enough = [secret for secret in secrets if len(secret) >= _SHORTEST_SECRET]
    hidden: dict[str, Any] = _hide(values, "", sorted(long_enough, key=len, reverse=True))
    return hidden


def _public_fields(config: Any) -> dict[str, Any]:
    fields = getattr(config, "__dict__", {"config": config})
    return {name: value for name, value in fields.items() if not name.startswith("_")}


def _plain(value: Any, variables: set[str]) -> Any:
    """Lists and dicts for all containers. It adds the variables that OmegaConf would read."""
    omegaconf = sys.modules.get("omegaconf")
    if omegaconf and omegaconf.OmegaConf.is_config(value):
        convert = omegaconf.OmegaConf.to_container
        variables.update(_FROM_ENVIRONMENT.findall(repr(convert(value._get_root()))))
        value = _without_environment(convert(value), convert(value, resolve=True))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif isinstance(value, Namespace | SimpleNamespace):
        value = _public_fields(value)
    elif hasattr(type(value), "__attrs_attrs__"):
        value = import_module("attr").asdict(value, recurse=False)
    if isinstance(value, Mapping):
        return {key: _plain(each, variables) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each, variables) for each in value]
    return value


def _without_environment(written: Any, resolved: Any) -> Any:
    """What was read from the environment stays as it was written, such as ${oc.env:TOKEN}."""
    if isinstance(written, dict):
        return {key: _without_environment(written[key], each) for key, each in resolved.items()}
    if isinstance(written, list):
        return list(map(_without_environment, written, resolved))
    return written if isinstance(written, str) and _FROM_ENVIRONMENT.search(written) else resolved


def _is_option(item: Any) -> bool:
    return isinstance(item, str) and item.startswith("--")


def _hide(value: Any, name: str, secrets: list[str]) -> Any:
    if isinstance(value, dict):
        return {_hide(k, "", secrets): _hide(each, str(k), secrets) for k, each in value.items()}
    if isinstance(value, list):
        # In a command line, an option names the item after it.
        names = [name, *(each if _is_option(each) else name for each in value)]
        return [_hide(each, own, secrets) for each, own in zip(value, names, strict=False)]
    if value is None or isinstance(value, Number):
        return value
    text = hidden = str(value)  # As W&B would send any other object.
    is_secret = _SECRET_NAME.search(name) or (
        _DOUBTFUL_NAME.search(name) and _CREDENTIAL.search(text)
    )
    if is_secret and not _FROM_ENVIRONMENT.search(text):
        return _HIDDEN
    for secret in secrets:
        hidden = hidden.replace(secret, _HIDDEN)
    hidden = _URL.sub(lambda url: without_secrets(url[0]), hidden)
    hidden = _ASSIGNED_SECRET.sub(rf"\1{_HIDDEN}", hidden)
    return value if hidden == text else hidden
