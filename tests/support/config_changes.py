"""Changes a checkpoint's settings one at a time, to find any that the fingerprint misses."""

import json
import random
from collections import Counter
from functools import reduce
from unittest.mock import patch

from cpuinfer.checkpoint.config.fields import ConfigFields
from cpuinfer.errors import CpuinferError


def sweep(folder, fingerprint, outputs, seed):
    """Counts the changes that are "refused", "noticed" or "harmless", and lists those missed.

    `fingerprint` and `outputs` are functions of the folder, which is changed and put back.
    """
    rng, counts, missed = random.Random(seed), Counter(), []
    first_fingerprint, settings = _settings_read(folder, fingerprint)
    first_outputs = outputs(folder)
    for (path, keys), (value, choices) in settings.items():
        original = path.read_bytes() if path.exists() else None
        for other in _other_values(value, choices, rng):
            path.write_text(json.dumps(_with(json.loads(original or "{}"), keys, other)))
            try:
                if fingerprint(folder) != first_fingerprint:
                    counts["noticed"] += 1
                elif outputs(folder) == first_outputs:
                    counts["harmless"] += 1
                else:
                    missed.append((path.name, ".".join(keys), other))
            except CpuinferError:
                counts["refused"] += 1
        path.write_bytes(original) if original else path.unlink()
    return counts, missed


def _settings_read(folder, fingerprint):
    """The fingerprint, and each setting that was asked for, even if its file omits it."""
    settings = {}
    get, choice = ConfigFields.get, ConfigFields.choice

    def note(fields, key, default, choices=()):
        path = folder / fields.file
        if path.suffix == ".json" and path.name != "modules.json":  # That one is a list.
            place = (path, (*fields.prefix.split(".")[:-1], key))
            value, known = settings.get(place, (None, ()))
            value = get(fields, key, default) if value is None else value
            settings[place] = (value, choices or known)

    def noting_get(fields, key, default=None):
        note(fields, key, default)
        return get(fields, key, default)

    def noting_choice(fields, key, *supported, default=None):
        note(fields, key, default, supported)
        return choice(fields, key, *supported, default=default)

    with patch.multiple(ConfigFields, get=noting_get, choice=noting_choice):
        return fingerprint(folder), settings


def _other_values(value, choices, rng):
    if choices:
        return [choice for choice in choices if choice != value] or ["other"]
    match value:
        case bool():
            return [not value]
        case int():
            return [value + rng.choice([-1, 1]), rng.choice([value * 2, value // 2]), None]
        case float():
            return [value * rng.uniform(0.4, 0.9) or 0.5, None]
        case str():
            return [value[::-1], None]
        case list() if value:
            return [value[1:] + value[:1], value[:1] * len(value), None]
        case None:
            return [rng.randint(1, 9)]
    return [None]


def _with(document, keys, value):
    def section(parent, key):
        parent[key] = parent.get(key) or {}
        return parent[key]

    reduce(section, keys[:-1], document)[keys[-1]] = value
    return document
