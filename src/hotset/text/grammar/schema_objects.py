"""Rules for an object's members in any order, whether it is written as JSON or between tags."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

from hotset.text.grammar.lark import Lark, either, repeat
from hotset.text.grammar.schema_forms import Form, Forms, Part, is_free, property_parts

_BITS = 64  # in a rule's parameter, which remembers the keys that have been written
_COUNTER = 48  # with more required keys than bits, the bits from here on count the rest


@dataclass(frozen=True)
class Syntax:
    """How an object is written. `opener` and `separator` may be empty."""

    opener: str
    separator: str
    closer: str
    name: Callable[[str], str]  # gives a terminal for the text of a key
    names: Callable[[list[Part]], str | None]  # gives one for the keys that fit these schemas
    member: Callable[[str, list[Part]], str | None]  # gives a rule for such a key with its value; None if it has none


@dataclass
class _Members:
    required: list[str] = field(default_factory=list)
    optional: list[str] = field(default_factory=list)
    repeatable: list[str] = field(default_factory=list)  # those whose keys are not listed
    listed_first: bool = False  # the repeatable ones wait for a listed key, and for all that are required


class Objects:
    def __init__(self, lark: Lark, forms: Forms, strict: bool, leads: bool) -> None:
        """Sets how objects' keys are ordered.

        With `leads`, listed keys come first where the schema is silent on others. Else a model makes its own up.
        """
        self._leads = leads
        self._lark = lark
        self._forms = forms
        self._strict = strict

    def rule(self, form: Form, syntax: Syntax, only: Collection[str] | None = None) -> str | None:
        """Gives None if no object fits. `only` lists all the keys, unless the schema says that there are others."""
        members = _Members()
        key_parts = [part.inner("propertyNames") for part in form.having("propertyNames")]
        names = dict.fromkeys(name for part in form.having("properties", Mapping) for name in part.schema["properties"])
        names |= form.required
        words = ("additionalProperties", "patternProperties", "unevaluatedProperties", "propertyNames")
        silent = not any(map(form.having, words))  # on other keys
        members.listed_first = silent and self._leads
        closed = silent and only is not None
        if closed:
            names |= dict.fromkeys(only or ())
        elif (choices := self._key_choices(key_parts)) is not None and not form.having("patternProperties"):
            names = form.required | choices
            closed = True
        elif names:
            self._note_checks_of_listed_keys(form)
        for name in names:
            self._lark.spend(10 * len(form.parts))
            member = syntax.member(syntax.name(name), property_parts(form, name))
            if member:
                (members.required if name in form.required else members.optional).append(member)
            elif name in form.required:
                return None
        if not closed:
            members.repeatable = self._others(form, syntax, key_parts, list(map(syntax.name, names)))
        self._note_dependencies(form)
        return self._counted(form, syntax, members)

    def _key_choices(self, parts: list[Part]) -> dict[str, None] | None:
        forms = self._forms.of(parts)
        if any(form.choices is None for form in forms):
            return None
        # pydantic lists the keys of dict[IntEnum, ...] as numbers.
        return dict.fromkeys(str(value) for form in forms for value in (form.choices or {}).values())

    def _note_checks_of_listed_keys(self, form: Form) -> None:
        for part in form.having("patternProperties", Mapping):
            if not all(map(is_free, part.schema["patternProperties"].values())):
                self._forms.note(part, "patternProperties")
        for part in form.having("propertyNames", Mapping):
            if not is_free({word: value for word, value in part.schema["propertyNames"].items() if word != "type"}):
                self._forms.note(part, "propertyNames")

    def _note_dependencies(self, form: Form) -> None:
        for word in ("dependentRequired", "dependentSchemas", "dependencies"):
            for part in form.having(word, Mapping):
                for need in part.schema[word].values():
                    met = (
                        all(isinstance(name, str) and name in form.required for name in need)
                        if isinstance(need, list)
                        else is_free(need)
                    )
                    if not met:
                        self._forms.note(part, word)

    def _others(self, form: Form, syntax: Syntax, key_parts: list[Part], taken: list[str]) -> list[str]:
        """Gives the members whose keys are not listed: one for each pattern, and one for all the rest."""

        def member(keys: str | None, without: list[str], parts: list[Part]) -> str | None:
            if keys and without:
                keys = self._lark.terminal(f"{keys} & ~{either(without)}")
            return syntax.member(keys, parts) if keys else None

        members: list[str | None] = []
        patterned = []
        for part in form.having("patternProperties", Mapping):
            for pattern in part.schema["patternProperties"]:
                noted = len(self._forms.let_go)
                keys = syntax.names([*key_parts, Part({"pattern": pattern}, f"{part.place}/patternProperties")])
                if members:  # a key may match both, and is held to one
                    self._forms.note(part, "patternProperties")
                members.append(member(keys, taken, [part.inner("patternProperties", pattern)]))
                if keys and noted == len(self._forms.let_go):  # a pattern that was let go would take every key
                    patterned.append(keys)
        rest = property_parts(form, None)
        if self._forms.of(rest):
            members.append(member(syntax.names(key_parts), taken + patterned, rest))
        return list(filter(None, members))

    def _counted(self, form: Form, syntax: Syntax, members: _Members) -> str | None:
        least, most = form.counts("Properties")
        required = len(members.required)
        listed = required + len(members.optional)
        if (most is not None and most < max(least, required)) or (least > listed and not members.repeatable):
            return None
        if not listed or most == 0:
            member = self._lark.rule(either(members.repeatable)) if members.repeatable else None
            return sequence(self._lark, syntax.opener, syntax.separator, syntax.closer, [], member, least, most)
        if members.repeatable or listed > _BITS:
            # Only listed keys are counted, but an object that needs just one key needs only not to be empty.
            for part in form.having("minProperties") if least > max(required, 1) else ():
                self._forms.note(part, "minProperties")
            for part in form.having("maxProperties") if members.repeatable or (most or 0) < listed else ():
                self._forms.note(part, "maxProperties")
            return self._any_order(form, syntax, members, not least, 0, None)
        return self._any_order(form, syntax, members, not least, least, most)

    def _any_order(
        self, form: Form, syntax: Syntax, members: _Members, may_be_empty: bool, least: int, most: int | None
    ) -> str:
        """Writes two rules that call each other: `next` is a listed member, and `after` what may follow one."""
        lark = self._lark
        required = len(members.required)
        overflow = members.required[_COUNTER:] if required > _BITS else []
        tracked = members.required[:_COUNTER] if overflow else (members.required + members.optional)[:_BITS]
        repeatable = members.repeatable + members.optional[max(len(tracked) - required, 0) :]
        next_ = lark.reserve()
        after = lark.reserve()

        done = [f"is_ones([0:{min(required, len(tracked))}])"] if required else []
        done += [f"bit_count_ge(_, {least})"] if least > required else []
        more = f"not(is_ones([0:{len(tracked)}]))"
        conditions = [f"bit_clear({bit})" for bit in range(len(tracked))]
        if most is not None and most < len(tracked):
            more = f"bit_count_lt(_, {most})"
            below_limit = f"bit_count_lt([{required}:{len(tracked)}], {most - required})"
            conditions[required:] = [f"and({one}, {below_limit})" for one in conditions[required:]]
        options = [f"{one} {after}::set_bit({bit}) %if {conditions[bit]}" for bit, one in enumerate(tracked)]
        if overflow:
            # Counting cannot tell a repeated key from a new one, so a strict schema has these come in its order.
            counter = f"[{_COUNTER}:{_BITS}]"
            for index, one in enumerate(overflow):
                condition = f"eq({counter}, {index})" if self._strict else f"lt({counter}, {len(overflow)})"
                options.append(f"{one} {after}::incr({counter}) %if {condition}")
            done.append(f"eq({counter}, {len(overflow)})")
            more = f"or({more}, lt({counter}, {len(overflow)}))"
            if not self._strict:
                self._forms.note(form.having("required")[0], "required")

        starts = [f"{next_}::0x0"]
        filler = ""
        if repeatable:
            other = lark.rule(either(repeatable))
            filler = lark.rule(f"({syntax.separator} {other})*")
            starts += [] if members.listed_first else [f"{other} {after}::0x0"]
        if may_be_empty and not required:
            starts.append(syntax.closer)
        finished = f"and({done[0]}, {done[1]})" if len(done) == 2 else done[0] if done else "true"
        lark.define(f"{next_}::_", " | ".join(options))
        onward = f"{syntax.separator} {next_}::_"
        if members.listed_first and filler and done:
            onward = f"{onward} %if not({finished}) | {filler} {onward} %if and({finished}, {more})"
        else:
            onward = f"{filler} {onward} %if {more}"
        lark.define(f"{after}::_", f"{filler} {syntax.closer} %if {finished} | {onward}")
        return lark.rule(" | ".join(f"{syntax.opener} {start}" for start in starts))


def sequence(
    lark: Lark,
    opener: str,
    separator: str,
    closer: str,
    first: list[str],
    rest: str | None,
    least: int,
    most: int | None,
) -> str | None:
    """Gives a rule for `least` to `most` items: those in `first`, then any number like `rest`. None if none fits."""
    if rest is None:
        most = len(first) if most is None else min(most, len(first))
    if most is not None and most < least:
        return None
    items = (first or [rest or ""])[:most]
    tail = ""
    if rest is not None and (most is None or most > len(items)):
        later = lark.rule(f"{separator} {rest}")
        tail = repeat(later, max(least - len(items), 0), most and most - len(items))
    for index in reversed(range(len(items))):
        tail = f"{separator if index else ''} {items[index]} {tail}"
        if index >= least:
            tail = lark.rule(tail) + "?"
    return lark.rule(f"{opener} {tail} {closer}")
