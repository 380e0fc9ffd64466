"""Terminals for the JSON numbers between two bounds.

Whether 0.015e3 is under 20 takes arithmetic that no regex has. So a bounded number may have an exponent only after a
mantissa with one leading digit, which is how every library writes it, or else an exponent of zero.
"""

from dataclasses import dataclass
from decimal import Decimal

from hotset.text.grammar.lark import Lark, either

_DIGITS = "[0-9]"
_FRACTION = r"(\.[0-9]+)?"
_ZEROS = r"(\.0+)?"
_NO_EXPONENT = "([eE][+-]?0+)?"
_EXPONENT = r"[eE](-[0-9]+|\+?0*([12]?[0-9]{1,2}|30[0-8]))"  # no double is larger
# 2.5 is no start for an integer, though 2.5e1 is one: a model that meant 2.5 would be pushed to 25.
_WHOLE = rf"[1-9][0-9]*{_ZEROS}([eE](-0+|\+?0*[0-9]{{1,2}}))?"
_POSITIVE = rf"([1-9][0-9]*{_FRACTION}|0\.0*[1-9][0-9]*)"
_COMPARABLE = rf"{_POSITIVE}{_NO_EXPONENT}|[1-9]{_FRACTION}{_EXPONENT}"
_ZERO = rf"-?0{_ZEROS}({_EXPONENT})?"

ANY_NUMBER = rf"/-?(0|[1-9][0-9]*){_FRACTION}({_EXPONENT})?/"
ANY_INTEGER = f"/-?{_WHOLE}|{_ZERO}/"


@dataclass(frozen=True)
class Bound:
    value: Decimal
    inclusive: bool

    def __neg__(self) -> "Bound":
        return Bound(self.value.copy_negate(), self.inclusive)


def is_between(value: Decimal, low: Bound | None, high: Bound | None) -> bool:
    above = low is None or value > low.value or (low.inclusive and value == low.value)
    return above and (high is None or value < high.value or (high.inclusive and value == high.value))


def between(lark: Lark, low: Bound | None, high: Bound | None, integer: bool) -> str | None:
    """Gives a terminal, or None if there is no such number."""
    if low is None and high is None:
        return lark.terminal(ANY_INTEGER if integer else ANY_NUMBER)
    if integer:
        low = low and _next_integer(low)
        high = high and -_next_integer(-high)
    if low and high and not (low.value < high.value or is_between(low.value, low, high)):
        return None
    options = [f"/{_ZERO}/"] if is_between(Decimal(0), low, high) else []
    if high is None or high.value > 0:
        options.append(_positive(lark, low, high, integer))
    if low is None or low.value < 0:
        options.append('"-" ' + _positive(lark, high and -high, low and -low, integer))
    return lark.terminal(either(options))


def exactly(value: Decimal) -> str:
    """Gives a regex literal for the spellings of one number."""
    if not value:
        return f"/{_ZERO}/"
    digits, power = _scientific(value)
    exponent = rf"\+?0*{power}" if power >= 0 else f"-0*{-power}"
    sign = "-" if value < 0 else ""
    return f"/{sign}({_equal(digits, power)}{_NO_EXPONENT}|{_equal(digits, 0)}[eE]{exponent})/"


def multiples(step: Decimal) -> str | None:
    """Gives a regex literal for a step's multiples with no exponent, if three digits or fewer tell them apart."""
    digits, power = _scientific(step)
    width = next((width for width in range(4) if 10**width % int(digits[:9]) == 0), None)
    if width is None or len(digits) > 3 or abs(power) > 20:
        return None
    last = power + 1 - len(digits)  # the power of ten of the step's last digit
    options = []
    for ending in range(0, 10**width, int(digits)):
        # What each place must hold, by its power of ten. Higher places are free, and lower ones hold zeros.
        places = dict.fromkeys(range(last), "0") | dict.fromkeys(range(last, 0), _DIGITS)
        places |= {last + index: str(ending // 10**index % 10) for index in range(width)}
        whole = "".join(places[place] for place in range(last + width - 1, -1, -1))
        fraction = "0*"
        may_end = True
        for place in range(last, 0):
            may_end &= places[place] in ("0", _DIGITS)
            fraction = f"({places[place]}{fraction}){'?' * may_end}"
        options.append(rf"({_DIGITS}*{whole}|{whole.lstrip('0') or '0'})(\.{fraction}){'?' * may_end}")
    return f"/-?({'|'.join(options)})/"


def _next_integer(low: Bound) -> Bound:
    whole = int(low.value)
    return Bound(Decimal(whole if is_between(Decimal(whole), low, None) else whole + 1), inclusive=True)


def _positive(lark: Lark, low: Bound | None, high: Bound | None, integer: bool) -> str:
    conditions = []
    if low and low.value > 0 and not (integer and low.value == 1):
        conditions.append(f"/{_above(low.value, low.inclusive)}/")
    if high:
        conditions.append(f"~/{_above(high.value, not high.inclusive)}/")
    if conditions:
        conditions.insert(0, f"/{_COMPARABLE}/")
    if integer or not conditions:
        conditions.insert(0, f"/{_WHOLE}/" if integer else f"/{_POSITIVE}({_EXPONENT})?/")
    return lark.terminal(" & ".join(conditions))


def _scientific(value: Decimal) -> tuple[str, int]:
    """Gives the significant digits, and the power of ten of the first."""
    return "".join(map(str, value.as_tuple().digits)).strip("0"), value.adjusted()


def _above(value: Decimal, inclusive: bool) -> str:
    """Gives a regex that picks the comparable numbers that are over a positive value."""
    digits, power = _scientific(value)
    if power >= 0:
        longer = f"[1-9]{_DIGITS}{{{power + 1},}}{_FRACTION}"
    else:
        longer = f"[1-9]{_DIGITS}*{_FRACTION}" + (rf"|0\.0{{0,{-power - 2}}}[1-9]{_DIGITS}*" if power < -1 else "")
    same = rf"\+?0*{power}" if power > 0 else f"-0*{-power}" if power else "[+-]?0+"
    return (
        f"({longer}|{_greater(digits, power, inclusive)}){_NO_EXPONENT}"
        f"|[1-9]{_FRACTION}[eE]({_exponents_above(power)})"
        f"|({_greater(digits, 0, inclusive)})[eE]{same}"
    )


def _exponents_above(power: int) -> str:
    if power >= 0:
        text = str(power)
        later = [
            f"{text[:index]}[{int(one) + 1}-9]{_DIGITS}{{{len(text) - index - 1}}}"
            for index, one in enumerate(text)
            if one != "9"
        ]
        return rf"\+?0*({'|'.join([f'[1-9]{_DIGITS}{{{len(text)},}}', *later])})"
    text = str(-power).zfill(3)
    earlier = [
        f"{text[:index].lstrip('0')}[0-{int(one) - 1}]{_DIGITS}{{{2 - index}}}"
        for index, one in enumerate(text)
        if one != "0"
    ]
    shorter = [f"{_DIGITS}{{1,{len(str(-power)) - 1}}}"] if power <= -10 else []
    return rf"\+?{_DIGITS}+|-0*({'|'.join(earlier + shorter)})"


def _prefix(digits: str, power: int) -> str:
    """Writes leading digits whose first has this power of ten, with the point if they go past it."""
    if power < 0:
        return rf"0\.0{{{-power - 1}}}{digits}"
    return digits if len(digits) <= power + 1 else rf"{digits[: power + 1]}\.{digits[power + 1 :]}"


def _equal(digits: str, power: int) -> str:
    missing = power + 1 - len(digits)  # before the point
    return _prefix(digits, power) + (f"0{{{missing}}}{_ZEROS}" if missing >= 0 else "0*")


def _greater(digits: str, power: int, inclusive: bool) -> str:
    """Gives a regex for the greater numbers, with no exponent, whose first digit has the same power of ten."""

    def any_rest(written: int) -> str:
        missing = power + 1 - written
        return f"{_DIGITS}{{{missing}}}{_FRACTION}" if missing >= 0 else f"{_DIGITS}*"

    options = [
        f"{_prefix(digits[: index + 1], power)[:-1]}[{int(digit) + 1}-9]{any_rest(index + 1)}"
        for index, digit in enumerate(digits)
        if digit != "9"
    ]
    missing = power + 1 - len(digits)
    if inclusive:
        rest = any_rest(len(digits))
    elif missing < 0:
        rest = f"0*[1-9]{_DIGITS}*"
    else:
        places = [f"0{{{zeros}}}[1-9]{any_rest(len(digits) + zeros + 1)}" for zeros in range(missing)]
        rest = "({})".format("|".join([*places, rf"0{{{missing}}}\.0*[1-9]{_DIGITS}*"]))
    return "|".join([*options, _prefix(digits, power) + rest])
