"""Random valid spellings of a JSON value."""

import json
from decimal import Decimal


def respell(value, rng):
    """Gives JSON with shuffled keys, any white space, any escapes and any form of number."""

    def space():
        return "".join(rng.choices(" \t\r\n", k=rng.choice((0, 0, 1, 2, 20))))

    if isinstance(value, dict):
        members = [f"{respell(key, rng)}{space()}:{space()}{respell(one, rng)}" for key, one in value.items()]
        rng.shuffle(members)
        return "{" + ",".join(space() + one + space() for one in members or [""]) + "}"
    if isinstance(value, list):
        return "[" + ",".join(space() + one + space() for one in [respell(one, rng) for one in value] or [""]) + "]"
    if isinstance(value, str):
        return '"' + "".join(_character(letter, rng) for letter in value) + '"'
    if type(value) is int:
        return str(value) + rng.choice(("", "", ".0", "e0", ".00E+0"))
    if type(value) is float:
        number = Decimal(repr(value))
        return rng.choice((repr(value), f"{number:f}", f"{number:e}", f"{number:E}"))
    return json.dumps(value)


def _character(letter, rng):
    units = letter.encode("utf-16-be").hex()
    digits = rng.choice((units, units.upper()))
    escaped = "".join("\\u" + digits[at : at + 4] for at in range(0, len(digits), 4))
    short = "\\/" if letter == "/" else json.dumps(letter)[1:-1]
    return rng.choice((escaped, short, *[json.dumps(letter, ensure_ascii=False)[1:-1]] * 3))
