"""Finds out how a template turns reasoning on and off and which efforts it takes, by trying them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from hotset.host.errors import HotsetError

Variables = dict[str, Any]

LEVELS = ("minimal", "low", "medium", "high", "xhigh", "max")
_COMMON = ("low", "medium", "high")
_UNKNOWN = "unheard_of"

_EFFORT_NAMES = ("reasoning_effort", "reasoning_strength", "thinking_effort")
_SWITCH_NAMES = ("enable_thinking", "thinking")
_ON = dict.fromkeys(_SWITCH_NAMES, True)
_OFF = dict.fromkeys(_SWITCH_NAMES, False)
# For templates that know neither of those.
_OTHER_OFF: tuple[tuple[str, Any], ...] = (
    ("reasoning", False),
    ("disable_reasoning", True),
    ("thinking_mode", "disabled"),
    ("thinking_budget", 0),
    ("reasoning_effort", "no_think"),
    ("reasoning_effort", "none"),
)
_OTHER_ON: tuple[tuple[str, Any], ...] = (("reasoning", True), ("thinking_mode", "enabled"))

OWN_NAMES = (*_SWITCH_NAMES, "reasoning_effort")  # of variables that mean something whatever the template calls them


@dataclass(frozen=True)
class Efforts:
    """The variables that set one template's reasoning."""

    name: str = ""  # of the one that takes an effort
    levels: tuple[str, ...] = ()  # that it takes, rising
    on: Variables = field(default_factory=_ON.copy)
    off: Variables = field(default_factory=_OFF.copy)

    def nearest(self, level: str) -> Variables:
        """Gives the known effort that is nearest to the one asked for. Of two that are as near, the higher wins."""
        if not self.levels:
            return {}
        wanted = LEVELS.index(level)
        return {self.name: min(reversed(self.levels), key=lambda one: abs(LEVELS.index(one) - wanted))}

    def variables(self, reasoning: bool | str | None, given: Mapping[str, Any]) -> Variables:
        """Gives the template's variables for a request's `reasoning` and its own variables, which win."""
        if not (isinstance(reasoning, bool | None) or reasoning in ("none", *LEVELS)):
            raise HotsetError(f"The reasoning effort is {reasoning!r:.40}. Use one of none, {', '.join(LEVELS)}.")
        rest = dict(given)
        level = reasoning if isinstance(reasoning, str) else None
        thinks = None if reasoning is None else reasoning not in (False, "none")
        effort: Variables = {}  # from `given`, so it holds even if reasoning is off
        for name in filter(rest.__contains__, dict.fromkeys(("reasoning_effort", self.name))):
            word = rest[name].strip().lower() if isinstance(rest[name], str) else rest[name]
            if word in (None, "none", *LEVELS):
                del rest[name]
            if word in ("none", *LEVELS):
                level = word
                thinks = word != "none"
                effort = self.nearest(word) if thinks else {}
        for name in reversed(_SWITCH_NAMES):
            if (switch := _boolean(name, rest.pop(name, None))) is not None:
                thinks = switch
        if thinks is None:
            return rest
        if not thinks:
            return self.off | effort | rest
        return self.on | (self.nearest(level) if level in LEVELS else {}) | rest


def _boolean(name: str, value: Any) -> bool | None:
    """Reads a switch.

    Config files and forms give these as words or numbers, and a template would read "false" as true.
    """
    if isinstance(value, Mapping):  # Anthropic's and DeepSeek's {"type": "disabled"}
        value = value.get("type", value)
    word = str(value).strip().lower()
    if value is None:
        return None
    if word in ("true", "1", "on", "yes", "enabled", "adaptive"):
        return True
    if word in ("false", "0", "off", "no", "disabled"):
        return False
    raise HotsetError(f"chat_template_kwargs.{name} is {value!r:.40}. Use true or false.")


def probe_efforts(render: Callable[[Variables], str | None], source: str) -> Efforts:
    """Finds the variables that set a template's reasoning.

    `render` gives the prompt of one short question, or None if the template refuses the variables.
    """
    efforts = Efforts()
    for name in filter(source.__contains__, _EFFORT_NAMES):
        if levels := _levels(render, name, source):
            efforts = Efforts(name, levels)
            break
    on = render(_ON)
    if on != render(_OFF):
        return efforts
    for name, value in _OTHER_ON:
        if name in source and render(_ON | {name: value}) not in (None, on):
            efforts.on[name] = value
    for name, value in _OTHER_OFF:
        if name not in source or (isinstance(value, str) and not _mentions(source, value)):
            continue
        if (off := render(_OFF | {name: value})) is None:
            continue
        if off != on and (name != efforts.name or not _replies(render, name) or value != "none"):
            efforts.off[name] = value
            return efforts
        if off == on and name == efforts.name and value != "none":  # it does not reason unless it is given an effort
            efforts.on.update(efforts.nearest("medium"))
            return efforts
    if len(efforts.on) == len(_ON):
        efforts.off.update(efforts.nearest(LEVELS[0]))  # it always reasons
    return efforts


def _levels(render: Callable[[Variables], str | None], name: str, source: str) -> tuple[str, ...]:
    """Finds the efforts that a template takes.

    A template may refuse a level that it does not know, print it as it is, or fall back to some default.
    """
    unknown = render(_ON | {name: _UNKNOWN})
    texts = {level: text for level in LEVELS if (text := render(_ON | {name: level})) is not None}
    if unknown is None:
        return tuple(texts)
    named = [level for level in texts if _mentions(source, level)]
    if _UNKNOWN in unknown:
        return tuple(level for level in texts if level in _COMMON or level in named)
    known = [level for level in texts if texts[level] != unknown]
    if not known:
        return ()
    if _mentions(source, "no_think") and unknown == render(_ON | {name: "no_think"}):
        return tuple(known)
    defaults = [level for level in named if level not in known] or _COMMON
    return tuple(level for level in texts if level in known or level in defaults)


def _replies(render: Callable[[Variables], str | None], name: str) -> bool:
    return _UNKNOWN in (render(_ON | {name: _UNKNOWN}) or "")


def _mentions(source: str, word: str) -> bool:
    return f'"{word}"' in source or f"'{word}'" in source
