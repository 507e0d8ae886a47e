"""The configs that a case offers, narrowed by what a user has set. It hands out valid ones only."""

import functools
import itertools
import math
import random
from collections.abc import Iterable, Iterator, Mapping

from tmabench.kernels.case import Case, Variant
from tmabench.kernels.config import Config, Value, spell
from tmabench.kernels.keys import InputError, nearest

Knobs = dict[str, tuple[Value, ...]]

_LISTED = 4000
_DRAWS = 20_000  # Random configs to try before a large space counts as empty.


class Space:
    """`settings` gives, for some knobs, the only values allowed; each may be text, as typed.

    Raises `InputError` for an unknown knob or value, or for settings that no back end has together.
    """

    def __init__(self, case: Case, settings: Mapping[str, Iterable[Value]] | None = None) -> None:
        self.case = case
        workload = case.workload
        offered = {b.name: {"backend": (b.name,), **workload.knobs(case.problem, b)} for b in workload.backends}
        self._defaults = {b.name: {"backend": b.name, **workload.defaults(case.problem, b)} for b in workload.backends}
        known = _merge(offered.values())
        self.settings: Knobs = dict(_read_setting(case, known, *setting) for setting in (settings or {}).items())
        # A back end that lacks a knob that was set drops out, so a setting is never ignored.
        narrowed = {name: self._narrow(knobs) for name, knobs in offered.items()}
        self.backends: dict[str, Knobs] = {name: knobs for name, knobs in narrowed.items() if all(knobs.values())}
        self._listed_configs = workload.listed_configs(case.problem)
        if not self.backends:
            have = "; ".join(
                f"backend={name} "
                + (f"has {', '.join(list(knobs)[1:])}" if all(knobs.values()) else "can't run this case")
                for name, knobs in offered.items()
            )
            raise InputError(f"{self._settings_text()}: no back end has these together ({have})")

    @property
    def knobs(self) -> Knobs:
        return _merge(self.backends.values())

    @property
    def size(self) -> int:
        """Combinations of values, valid or not."""
        if self._listed_configs is not None:
            return len(self._every())
        return sum(math.prod(map(len, knobs.values())) for knobs in self.backends.values())

    @property
    def listed(self) -> bool:
        """Whether it is small enough for a search to list."""
        return self.size <= _LISTED

    def rejection(self, config: Config) -> str | None:
        return Variant(self.case, config).rejection

    def __contains__(self, config: Config) -> bool:
        return self._allows(config) and self.rejection(config) is None

    @functools.cached_property
    def default(self) -> Config:
        """A sensible valid config. Raises `InputError`, with the reason, if the settings leave none."""
        first = self.complete(next(iter(self.case.workload.suggestions(self.case.problem)), {}))
        found = next(iter(self.starts), None) or self._repair(first) or next(self.samples(random.Random(0)), None)
        if found is None:
            raise InputError(
                f"{self._settings_text()} leaves no valid config for {self.case.name}: {self.rejection(first)}"
            )
        return found

    @functools.cached_property
    def starts(self) -> list[Config]:
        """The workload's suggestions that are valid under the settings, the most promising first."""
        configs = dict.fromkeys(map(self.complete, self.case.workload.suggestions(self.case.problem)))
        return [config for config in configs if self.rejection(config) is None]

    def complete(self, values: Mapping[str, Value]) -> Config:
        """The config nearest to `values` that the settings allow. It may be invalid."""
        backend = str(values.get("backend"))
        backend = backend if backend in self.backends else next(iter(self.backends))
        wanted = self._defaults[backend] | dict(values)
        knobs = self.backends[backend].items()
        return Config({name: _closest(wanted[name], choices) for name, choices in knobs})

    def draw(self, rng: random.Random) -> Config:
        """A random config, valid or not. The default back end gets most draws."""
        (knobs,) = rng.choices(list(self.backends.values()), [4 * len(k) ** 2 for k in self.backends.values()])
        return Config({name: rng.choice(choices) for name, choices in knobs.items()})

    def samples(self, rng: random.Random) -> Iterator[Config]:
        """Distinct valid configs in random order, until there are no more."""
        if self.size <= _DRAWS:
            every = self._every()
            rng.shuffle(every)
            yield from (config for config in every if self.rejection(config) is None)
            return
        seen: set[Config] = set()
        misses = 0
        while misses < _DRAWS:
            misses += 1
            # Keep the back end until a draw is valid, or the one with the fewest rules would win most draws.
            knobs = self.backends[str(self.draw(rng)["backend"])]
            for _ in range(min(200, _DRAWS - misses)):
                config = Config({name: rng.choice(choices) for name, choices in knobs.items()})
                misses += 1
                if config not in seen and self.rejection(config) is None:
                    seen.add(config)
                    misses = 0
                    yield config
                    break

    def neighbours(self, config: Config) -> list[Config]:
        """The valid configs that differ from `config` in one knob."""
        return [other for other in self._changes(config) if self.rejection(other) is None]

    def _allows(self, config: Config) -> bool:
        knobs = self.backends.get(str(config.get("backend")))
        return (
            knobs is not None and knobs.keys() == config.keys() and all(config[name] in knobs[name] for name in knobs)
        )

    def _every(self) -> list[Config]:
        if self._listed_configs is not None:
            return list(filter(self._allows, self._listed_configs))
        return [config for knobs in self.backends.values() for config in _product(knobs)]

    def _changes(self, config: Config) -> Iterator[Config]:
        for name, choices in self.backends[str(config["backend"])].items():
            here = choices.index(config[name]) if config[name] in choices else 0
            for _, choice in sorted(enumerate(choices), key=lambda pair: abs(pair[0] - here)):
                if choice != config[name]:
                    yield config.replace(**{name: choice})

    def _repair(self, config: Config) -> Config | None:
        """A valid config at most two knobs away."""
        near = itertools.chain([config], self._changes(config))
        farther = (second for first in self._changes(config) for second in self._changes(first))
        return next((other for other in itertools.chain(near, farther) if self.rejection(other) is None), None)

    def _narrow(self, knobs: Knobs) -> Knobs:
        allowed = {name: tuple(v for v in values if _offers(knobs, name, v)) for name, values in self.settings.items()}
        return knobs | allowed

    def _settings_text(self) -> str:
        return " ".join(f"{name}={','.join(map(spell, values))}" for name, values in self.settings.items()) or "nothing"


def _merge(backends: Iterable[Knobs]) -> Knobs:
    merged: Knobs = {}
    for knobs in backends:
        for name, values in knobs.items():
            merged[name] = tuple(dict.fromkeys(merged.get(name, ()) + values))
    return merged


def _product(knobs: Knobs) -> Iterator[Config]:
    return (Config(dict(zip(knobs, values, strict=True))) for values in itertools.product(*knobs.values()))


def _closest(value: Value, choices: tuple[Value, ...]) -> Value:
    if value in choices:
        return value
    numbers = [choice for choice in choices if isinstance(choice, int)]
    return min(numbers, key=lambda n: abs(n - value)) if numbers and isinstance(value, int) else choices[0]


def _is_box(name: str, value: Value) -> bool:
    """Boxes are too many to list, so any may be set, and the workload's rules judge it."""
    return name == "box" and all(part.isdecimal() and len(part) < 7 for part in str(value).split("x"))


def _offers(knobs: Knobs, name: str, value: Value) -> bool:
    return name in knobs and (value in knobs[name] or _is_box(name, value))


def _read_setting(case: Case, known: Knobs, name: str, values: Iterable[Value]) -> tuple[str, tuple[Value, ...]]:
    texts = [spell(value).strip().lower() for value in values]
    name = next((knob for knob in known if knob.lower() == name.strip().lower()), name)
    if name not in known:
        raise InputError(f"{name}={','.join(texts)}: {case.workload.name} has no knob {name}; {nearest(name, known)}")
    if not texts:
        raise InputError(f"{name} is set to no value: give at least one, or leave it out")
    spelled = {spell(value).lower(): value for value in known[name]}
    for text in texts:
        if text not in spelled and not _is_box(name, text):
            hint = nearest(text, spelled) if not text.isdecimal() else f"choose from {', '.join(spelled)}"
            raise InputError(f"{name}={text} is not a value of that knob; {hint}")
    return name, tuple(dict.fromkeys(spelled.get(text, int(text) if text.isdecimal() else text) for text in texts))
