"""A run's configuration as plain values, without the secrets in it."""

from __future__ import annotations

import dataclasses
import os
import re
import sys
from collections.abc import Mapping
from importlib import import_module
from numbers import Number
from typing import Any

from corehooks._storage._urls import without_secrets

_HIDDEN = "***"
_SECRET_NAME = re.compile(
    r"(?i)(^|[_.-])(password|passwd|secret|(api|access|secret|private)_?key"
    r"|(hf|hub|api|auth|access|session|bearer)_?token)$|^token$"
)
_SECRET_VARIABLE = re.compile(r"TOKEN|KEY|SECRET|PASSWORD|CREDENTIAL")
_FROM_ENVIRONMENT = re.compile(r"\$\{\s*(?:oc\.)?env:\s*['\"]?(\w*)")
_URL = re.compile(r"[\w+.-]+://\S+")
_SHORTEST_SECRET = 6  # A shorter value, such as "1", would be found in all kinds of text.


def redacted(config: Any) -> dict[str, Any]:
    """Hides URLs' passwords, values under names such as api_key, and those of the environment."""
    variables = {name for name in os.environ if _SECRET_VARIABLE.search(name)}
    values = _plain(config, variables)
    if not isinstance(values, dict):
        fields = getattr(config, "__dict__", {} if config is None else {"config": config})
        values = _plain({k: v for k, v in fields.items() if not k.startswith("_")}, variables)
    secrets = {os.environ.get(name, "") for name in variables}
    long_enough = [secret for secret in secrets if len(secret) >= _SHORTEST_SECRET]
    hidden: dict[str, Any] = _hide(values, "", sorted(long_enough, key=len, reverse=True))
    return hidden


def _plain(value: Any, variables: set[str]) -> Any:
    """Lists and dicts for all containers. It adds the variables that OmegaConf would read."""
    omegaconf = sys.modules.get("omegaconf")
    if omegaconf and omegaconf.OmegaConf.is_config(value):
        convert = omegaconf.OmegaConf.to_container
        variables.update(_FROM_ENVIRONMENT.findall(repr(convert(value._get_root()))))
        value = _without_environment(convert(value), convert(value, resolve=True))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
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


def _hide(value: Any, name: str, secrets: list[str]) -> Any:
    if isinstance(value, dict):
        return {key: _hide(each, str(key), secrets) for key, each in value.items()}
    if isinstance(value, list):
        return [_hide(each, name, secrets) for each in value]
    if value is None or isinstance(value, Number):
        return value
    text = hidden = str(value)  # As W&B would send any other object.
    if _SECRET_NAME.search(name) and not _FROM_ENVIRONMENT.search(text):
        return _HIDDEN
    for secret in secrets:
        hidden = hidden.replace(secret, _HIDDEN)
    hidden = _URL.sub(lambda url: without_secrets(url[0]), hidden)
    return value if hidden == text else hidden
