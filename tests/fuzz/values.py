"""Awkward texts and JSON values, and ways to damage both."""

import json
from pathlib import Path

from fourstroke.common.formats import TAGS

CHARACTERS = [*"ab_ \n\t\r<>/\"'\\{}[],:;`.-01eu%#|$é好🤔\x00\x1c\x7f\x85\xa0\u2028\ufeff"]
WORDS = ["null", "true", "NaN", "-1e5", "1e999", "07", "\\u00e9", "\\ud83d", "\\udd14", "name", "x" * 31]
NUMBERS = [0, 1, -1, 2, 7, 255, 2**31, 2**32, 2**63 - 1, 2**63, 2**64, -(2**63) - 1, 10**40, 10**400]
NUMBERS += [0.0, 0.5, -0.5, 1.0, 3.0, 1e-9, 1e-320, 1e39, 1e308]
ATOMS = [*CHARACTERS, *WORDS, *sorted(TAGS)]


def read_cases(name):
    return json.loads((Path(__file__).parents[1] / "cases" / name).read_text("utf-8"))["cases"]


def any_text(draw, atoms=ATOMS, most=8):
    return "".join(draw.choices(atoms, k=draw.randint(0, most)))


def any_value(draw, depth=2, text=any_text):
    match draw.randrange(7 if depth else 5):
        case 0:
            return draw.choice([None, True, False])
        case 1:
            return draw.choice(NUMBERS)
        case 5:
            return [any_value(draw, depth - 1, text) for _ in range(draw.randrange(4))]
        case 6:
            return {text(draw): any_value(draw, depth - 1, text) for _ in range(draw.randrange(4))}
    return text(draw)


def damage_text(draw, text, atoms=ATOMS):
    for _ in range(draw.randint(1, 3)):
        start = draw.randint(0, len(text))
        end = start + draw.choice([0, 0, 1, 3, 12, len(text)])
        text = text[:start] + draw.choice(["", any_text(draw, atoms, 2), text[start:end] * 2]) + text[end:]
    return text


def slots(value):
    """Every container within `value`, once with each of its keys."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from slots(value[key])


def damage_value(draw, value):
    """Changes one place within `value`."""
    if not (places := list(slots(value))):
        return
    (holder, key), (donor, donor_key) = draw.choices(places, k=2)
    graft = json.loads(json.dumps(donor[donor_key]))
    match draw.randrange(6):
        case 0:
            del holder[key]
        case 1:
            holder[key] = graft
        case 2 if isinstance(holder, list):
            holder.insert(draw.randint(0, len(holder)), json.loads(json.dumps(holder[key])))
        case 2:
            holder[str(donor_key)] = graft
        case 3 | 4 if isinstance(holder[key], str):
            holder[key] = damage_text(draw, holder[key])
        case _:
            holder[key] = any_value(draw)
