"""Typed settings that reject unknown keys, from Python, TOML or `section.key=value` text."""

import contextlib
import difflib
import json
import tomllib
import typing
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Self

import pydantic

from recloop.core.errors import UserError
from recloop.core.state_types import JsonObject


class Settings(pydantic.BaseModel):
    """The immutable base class of all settings. Rejects unknown keys and non-finite numbers."""

    model_config = pydantic.ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )

    @classmethod
    def load(cls, *layers: Mapping[str, object]) -> Self:
        """Merge nested mappings and validate the result.

        Args:
            layers: Nested settings. Later layers override earlier ones key by key.

        Raises:
            UserError: If a key is unknown or a value is invalid. The message names the key.
        """
        try:
            return cls.model_validate(merge_settings(*layers))
        except pydantic.ValidationError as error:
            raise UserError(_format_validation_error(cls, error)) from None

    def replace(self, changes: Mapping[str, object]) -> Self:
        """Return a validated copy with the nested `changes` applied."""
        return self.load(self.model_dump(exclude_unset=True), changes)


def _iter_dotted_keys(settings_class: type[Settings], prefix: str = "") -> Iterator[str]:
    for name, field in settings_class.model_fields.items():
        yield prefix + name
        annotation = field.annotation
        if (
            typing.get_origin(annotation) is None
            and isinstance(annotation, type)
            and issubclass(annotation, Settings)
        ):
            yield from _iter_dotted_keys(annotation, f"{prefix}{name}.")


def _format_validation_error(
    settings_class: type[Settings], error: pydantic.ValidationError
) -> str:
    details = error.errors()[0]
    key = ".".join(map(str, details["loc"]))
    if details["type"] == "extra_forbidden":
        nested_key = next(iter(flatten_settings(details["input"])), "")
        key = f"{key}.{nested_key}".rstrip(".")
        matches = difflib.get_close_matches(key, list(_iter_dotted_keys(settings_class)), n=1)
        suggestion = f"; did you mean {matches[0]}?" if matches else ""
        return f"unknown setting {key}{suggestion}"
    if details["type"] == "value_error":
        return f"{key}: {details['ctx']['error']}".lstrip(": ")
    return f"setting {key} = {details['input']!r}: {details['msg']}"


def merge_settings(*layers: Mapping[str, object]) -> JsonObject:
    """Merge nested mappings recursively. Later layers take precedence."""
    merged: JsonObject = {}
    for layer in layers:
        for key, value in layer.items():
            if isinstance(value, Settings):
                value = value.model_dump(exclude_unset=True)
            if isinstance(value, Mapping) and isinstance(merged.get(key), Mapping):
                value = merge_settings(merged[key], value)
            merged[key] = value
    return merged


def flatten_settings(tree: object, prefix: str = "") -> JsonObject:
    """Convert `{"a": {"b": 1}}` to `{"a.b": 1}`."""
    if not isinstance(tree, Mapping):
        return {prefix[:-1]: tree}
    flattened: JsonObject = {}
    for key, value in tree.items():
        flattened |= flatten_settings(value, f"{prefix}{key}.")
    return flattened


def nest_setting(key: str, value: object) -> JsonObject:
    """Convert the key `"a.b"` and its value to `{"a": {"b": value}}`."""
    section, separator, remainder = key.partition(".")
    return {section: nest_setting(remainder, value) if separator else value}


def diff_settings(previous: Mapping[str, object], current: Mapping[str, object]) -> list[str]:
    """Return one message for each dotted key whose value differs."""
    previous_values = flatten_settings(previous)
    current_values = flatten_settings(current)
    return [
        f"{key} was {previous_values.get(key)!r}, is now {current_values.get(key)!r}"
        for key in previous_values | current_values
        if previous_values.get(key) != current_values.get(key)
    ]


def read_toml(path: Path) -> JsonObject:
    """Parse a TOML settings file. Raises `UserError` if it is unreadable or invalid."""
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read the settings file {path}: {error}") from None


def parse_assignment(text: str) -> JsonObject:
    """Parse `section.key=value` into nested dicts. A value that is not TOML becomes a string."""
    key, separator, value = text.partition("=")
    if separator:
        for literal in (value, json.dumps(value, ensure_ascii=False)):
            with contextlib.suppress(tomllib.TOMLDecodeError):
                return tomllib.loads(f"{key} = {literal}")
    raise UserError(f"Invalid setting {text!r}: expected the form section.key=value.")
