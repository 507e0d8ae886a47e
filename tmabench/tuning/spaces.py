"""The space that a device searches for a case, and where in it the search starts."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

from tmabench.devices import Identity
from tmabench.kernels import Config, InputError, Space, Value
from tmabench.tuning.journal import Journal
from tmabench.tuning.study import Entry, Study
from tmabench.tuning.target import read_case, read_settings

_NEAREST_WINNERS = 3
_EARLIER_TRIALS = 3


def check_study(study: Study) -> None:
    """Raises `InputError` if a case's settings leave no valid config, or if TMA can address no case."""
    addressable = study.addressable
    if not addressable:
        case = study.entries[0].case
        others = f" (nor any other of the {len(study.entries)} cases)" if study.entries[1:] else ""
        raise InputError(f"TMA can't address {case.name}{others}: {case.unaddressable}")
    for entry in addressable:
        _ = Space(entry.case, entry.settings).default


def read_space(words: Sequence[str], sets: Iterable[str]) -> Space:
    """Of the one case typed. Raises `InputError` as `check_study` does."""
    entry = Entry(read_case(words), read_settings(sets))
    check_study(Study(entry.case.name, (entry,)))
    return Space(entry.case, entry.settings)


def unranked_knobs(space: Space, identity: Identity) -> list[str]:
    """The knobs with a choice of values that this device can't tell apart."""
    if identity.device == "gpu":
        return []
    return [name for name, values in space.knobs.items() if values[1:] and name not in space.case.workload.modelled]


def searched_space(entry: Entry, identity: Identity) -> tuple[Space, dict[str, Value]]:
    """The space, and the knobs held in it: those that the model can't see keep their default or first set value."""
    space = Space(entry.case, entry.settings)
    if not (unranked := unranked_knobs(space, identity)):
        return space, {}
    firsts = {name: values[:1] for name, values in space.settings.items() if name in unranked}
    firsts.setdefault("backend", space.knobs["backend"][:1])
    default = Space(entry.case, space.settings | firsts).default
    held = {name: default[name] for name in unranked if name in default}
    return Space(entry.case, space.settings | {name: (value,) for name, value in held.items()}), held


def starting_points(space: Space, journal: Journal, identity: Identity, trials: int) -> list[Config]:
    """Valid configs to try first. Trials from other cases and origins give starts, and nothing more."""
    winners = (record.knobs for record in journal.nearest_winners(space.case, identity))
    measured = [r for r in journal.records(space.case) if r.device == "gpu" and math.isfinite(r.cost_ms)]
    earlier = (record.knobs for record in sorted(measured, key=lambda record: record.cost_ms))
    suggested = space.starts or [space.default]
    backend = suggested[0]["backend"]
    own = [config for config in suggested if config["backend"] == backend][: max(4, trials // 5)]
    starts = [
        own[0],
        *_fitted(space, winners, _NEAREST_WINNERS),
        *own[1:4],
        *_fitted(space, earlier, _EARLIER_TRIALS),
        *_other_backends(space, backend),
        *own[4:],
    ]
    return list(dict.fromkeys(starts))


def _fitted(space: Space, configs: Iterable[Mapping[str, Value]], count: int) -> list[Config]:
    """The first few that are distinct and valid, once moved into the space."""
    fitted: list[Config] = []
    for config in map(space.complete, itertools.islice(configs, 10 * count)):
        if config not in fitted and config in space:
            fitted.append(config)
    return fitted[:count]


def _other_backends(space: Space, default: Value) -> Iterator[Config]:
    for name in space.backends.keys() - {default}:
        suggested = next((config for config in space.starts if config["backend"] == name), None)
        try:
            yield suggested or Space(space.case, space.settings | {"backend": (name,)}).default
        except InputError:
            continue  # The settings leave this back end no valid config.
