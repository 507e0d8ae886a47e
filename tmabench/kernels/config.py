"""Knobs and configs: the values that tell one variant of a workload from another."""

import dataclasses
import json
from collections.abc import Iterator, Mapping
from typing import Any

Value = int | str | bool


def spell(value: Value) -> str:
    """A value as users type it."""
    return str(value).lower() if isinstance(value, bool) else str(value)


class Config(Mapping[str, Value]):
    """A value for each knob of one back end, `backend` included. Frozen, hashable and equal by content."""

    def __init__(self, values: Mapping[str, Value]) -> None:
        self._values = dict(values)
        self._key = tuple(sorted(self._values.items()))

    @property
    def json(self) -> str:
        """The canonical form, which the store keeps."""
        return json.dumps(self._values, sort_keys=True, separators=(",", ":"))

    def replace(self, **values: Value) -> "Config":
        return Config(self._values | values)

    def __getitem__(self, name: str) -> Value:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return self._values == (other._values if isinstance(other, Config) else other)

    def __str__(self) -> str:
        return " ".join(f"{name}={spell(value)}" for name, value in self._values.items())

    def __repr__(self) -> str:
        return f"Config({self._values})"


def knob(*values: Value, default: Value) -> Any:
    """A field of a workload's config class, with the values that a search may give it."""
    return dataclasses.field(default=default, metadata={"values": values})


def describe(typed_config: Any) -> str:
    return str(Config(vars(typed_config)))


def knobs_of(config_class: type) -> dict[str, tuple[Value, ...]]:
    return {field.name: field.metadata["values"] for field in dataclasses.fields(config_class)}
