"""The options that `run` and `chat` share: flags over the environment over files."""

import argparse
import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from ..params import NEUTRAL_PARAMS, param_name, param_value
from .config_files import Layer, file_layers
from .exits import UsageError
from .trust import ONLY_LOWERED, check_trust, provider_of

FLAGS = "the command line"
_PATHS = ("agents", "mcp", "log")
_NOT_IN_ENVIRONMENT = ("params", "tools", "allow_write", "allow_shell")


@dataclass
class Settings:
    model: str | None = None
    base_url: str | None = None
    api_key_env: str | None = None
    proxy: str | None = field(default=None, repr=False)
    fallback: list[str] | None = None
    params: dict[str, Any] = field(default_factory=dict)
    instructions: str | None = None
    tools: bool | None = None
    allow_write: bool = False
    allow_shell: bool = False
    agents: Path | None = None
    mcp: Path | None = None
    max_cost: float | None = None
    max_steps: int | None = None
    max_seconds: float | None = None
    log: Path | None = None
    origins: dict[str, Layer] = field(default_factory=dict, repr=False)

    def flagged(self, name: str) -> bool:
        return name in self.origins and self.origins[name].source == FLAGS


_NAMES = [item.name for item in fields(Settings) if item.name != "origins"]


def settings_of(arguments: argparse.Namespace) -> Settings:
    profile = arguments.profile or os.environ.get("RETINUE_PROFILE") or None
    if arguments.no_config and (arguments.config or arguments.profile):
        raise UsageError("--no-config cannot go with --config or --profile: drop one.")
    layers = [] if arguments.no_config else file_layers(arguments.config, profile)
    values: dict[str, Any] = {}
    origins: dict[str, Layer] = {}
    for layer in [*layers, _environment(), _flags(arguments)]:
        _lay_over(values, origins, layer)
    check_trust(values, origins)
    params = {name[7:]: values.pop(name) for name in list(values) if name.startswith("params.")}
    return Settings(**values, params=params, origins=origins)


def _environment() -> Layer:
    names = [name for name in _NAMES if name not in _NOT_IN_ENVIRONMENT]
    values = {name: os.environ.get(f"RETINUE_{name.upper()}", "").strip() for name in names}
    return Layer("the RETINUE_ variables", {name: text for name, text in values.items() if text})


def _flags(arguments: argparse.Namespace) -> Layer:
    values = {name: value for name in _NAMES if (value := getattr(arguments, name)) is not None}
    values["params"] = {}
    for pair in arguments.params or ():
        name, equals, text = pair.partition("=")
        if not equals or not name.strip():
            raise UsageError("--set takes KEY=VALUE, as in --set temperature=0.2.")
        try:
            name = param_name(name.strip())
        except ValueError as error:
            raise UsageError(f"--set: {error}") from None
        values["params"][name] = param_value(name, text)
    return Layer(FLAGS, values)


def _lay_over(values: dict[str, Any], origins: dict[str, Layer], layer: Layer) -> None:
    new = _checked(layer)
    for name in _unbound(values, new):
        del values[name], origins[name]
    for name, value in new.items():
        if layer.trusted or name not in ONLY_LOWERED or value <= values.get(name, value):
            values[name], origins[name] = value, layer


def _unbound(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """A key, an address and vendor params belong to the provider that they were set beside."""
    if "model" in old and "model" in new and provider_of(old["model"]) != provider_of(new["model"]):
        vendor = [n for n in old if n.startswith("params.") and n[7:] not in NEUTRAL_PARAMS]
        return [name for name in ("base_url", "api_key_env", *vendor) if name in old]
    moved = "base_url" in new and new["base_url"] != old.get("base_url")
    placed = "model" in old or "base_url" in old
    return ["api_key_env"] if moved and placed and "api_key_env" in old else []


def _checked(layer: Layer) -> dict[str, Any]:
    """A layer's values in their final types, with each param as an entry of its own."""
    checked: dict[str, Any] = {}
    for spelling, raw in layer.values.items():
        name = spelling.lower().replace("-", "_")
        name = "fallback" if name == "fallbacks" else name
        if name not in _NAMES:
            raise UsageError(f"{layer.source}: unknown setting {spelling!r}. {_hint(name)}")
        try:
            value = _READERS.get(name, _text)(raw)
        except ValueError as wanted:
            where = f"--{name.replace('_', '-')}" if layer.source == FLAGS else spelling
            raise UsageError(f"{layer.source}: {where} must be {wanted}.") from None
        if name == "params":
            checked |= {f"params.{key}": item for key, item in value.items()}
        else:
            checked[name] = layer.folder / os.path.expanduser(value) if name in _PATHS else value
    return checked


def _hint(name: str) -> str:
    if name in NEUTRAL_PARAMS:
        return "Put it in a [params] table."
    if name == "provider":
        return 'Write model = "PROVIDER" or "PROVIDER:MODEL".'
    nearest = get_close_matches(name, _NAMES, 1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from {', '.join(_NAMES)}."


def _text(raw: object) -> str:
    if not isinstance(raw, str) or not raw.strip() or "\0" in raw:
        raise ValueError("some text")
    return raw.strip()


def _variable(raw: object) -> str:
    if not re.fullmatch(r"[A-Za-z_]\w*", name := _text(raw)):
        raise ValueError("the name of an environment variable, not the key itself")
    return name


def _targets(raw: object) -> list[str]:
    items: list[Any] = raw if isinstance(raw, list) else [raw]
    if not all(isinstance(item, str) for item in items):
        raise ValueError('a list of targets, like ["gemini", "openai"]')
    targets = [target.strip() for item in items for target in item.split(",")]
    return [target for target in targets if target not in ("", "none")]


def _switch(raw: object) -> bool:
    if not isinstance(raw, bool):
        raise ValueError("true or false, without quotes")
    return raw


def _amount(raw: object) -> float:
    try:
        amount = float(str(raw).removeprefix("$"))
    except ValueError:
        amount = math.nan
    if not 0 <= amount < math.inf:
        raise ValueError("a number from 0 up, like 2.5")
    return amount


def _count(raw: object) -> int:
    if not re.fullmatch(r"0*[1-9][0-9]*", str(raw).strip()):
        raise ValueError("a whole number from 1 up")
    return int(str(raw))


def _table(raw: object) -> dict[str, Any]:
    if not isinstance(raw, dict):
        raise ValueError("a table, like { temperature = 0.2 }")
    return raw


_READERS: Mapping[str, Callable[[object], Any]] = {
    "api_key_env": _variable,
    "fallback": _targets,
    "params": _table,
    "tools": _switch,
    "allow_write": _switch,
    "allow_shell": _switch,
    "max_cost": _amount,
    "max_steps": _count,
    "max_seconds": _amount,
}
