"""Seeded damage to valid input. YOKE_FUZZ=50 runs fifty times as many cases, from other seeds."""

import json
import os
import random

SCALE = int(os.environ.get("YOKE_FUZZ", 1))
ODD = [
    *(None, True, False, 0, 1, -1, 2, 0.5, 1e308, 5e-324, 2**63, 10**40),
    *("", " ", "1", "x", "\0", "é🦩", "{", "{}", "a" * 300),
    *([], [[]], [{}], [None], [1], [-1], ["a"], {}, {"1": 1}, {"type": []}, {"type": "function"}),
    json.loads("[" * 700 + "]" * 700),
]


def cases(count):
    """A generator of random numbers for each case."""
    return (random.Random(f"{SCALE} {case}") for case in range(count * SCALE))


def spoil(value, rng):
    """A copy with one part replaced, dropped or repeated, or swapped for a neighbour."""
    if not value or not isinstance(value, dict | list):
        return rng.choice(ODD)
    keys = list(value) if isinstance(value, dict) else range(len(value))
    copy, key, roll = value.copy(), rng.choice(keys), rng.random()
    if roll < 0.1:
        del copy[key]
    elif roll < 0.15:
        copy[key] = copy[rng.choice(keys)]
    elif roll < 0.2:
        copy[key] = [copy[key]] * 2
    else:
        copy[key] = rng.choice(ODD) if roll < 0.35 else spoil(copy[key], rng)
    return copy


def scratch(data, rng):
    """A copy with a few bytes cut, repeated or replaced."""
    start = rng.randrange(len(data))
    end = start + rng.choice((0, 1, 1, 2, 20))
    marks = [bytes([byte]) for byte in b'\0\t\n\r !"#%&*,-.0:<=>?[\\]e{|}~\x80\xff']
    return data[:start] + rng.choice([b"", data[start:end] * 2, b"\xef\xbb\xbf", *marks]) + data[end:]
