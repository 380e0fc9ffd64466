"""How a model writes reasoning and tool calls, told from its template and vocabulary."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from hotset.text.stream import Detokenizer, Finder
from hotset.text.tokenizer import Tokenizer

THINK, END_THINK = "<think>", "</think>"
CALL, END_CALL = "<tool_call>", "</tool_call>"
GRANITE_CALL = "<|tool_call|>"
FUNCTION, END_FUNCTION, PARAMETER, END_PARAMETER = "<function=", "</function>", "<parameter=", "</parameter>"
KEY, END_KEY, VALUE, END_VALUE = GLM = "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"
START, CHANNEL, CONSTRAIN, MESSAGE, END = HARMONY = (
    "<|start|>",
    "<|channel|>",
    "<|constrain|>",
    "<|message|>",
    "<|end|>",
)


@dataclass(frozen=True)
class Style:
    """
    json     <tool_call>{"name": F, "arguments": {...}}</tool_call>
    xml      <tool_call><function=F><parameter=K>value</parameter></function></tool_call>
    glm      <tool_call>F<arg_key>K</arg_key><arg_value>value</arg_value></tool_call>
    granite  an opener, then a JSON list of calls
    harmony  <|channel|>commentary to=functions.F <|constrain|>json<|message|>{...}<|call|>
    """

    kind: Literal["json", "xml", "glm", "granite", "harmony"]
    openers: tuple[str, ...] = (CALL,)  # of a call; the model usually writes the first
    thinks: bool = False  # in a <think> block
    native: bool = True  # if not, the template knows no style of ours, and the prompt has to explain this one
    name_last: bool = False  # in a call's JSON


def detect_style(source: str, tags: Mapping[str, int]) -> Style:
    if CHANNEL in source and all(tag in tags for tag in HARMONY):
        return Style("harmony", ())
    thinks = END_THINK in source or (THINK in source and THINK in tags)
    if GRANITE_CALL in source and GRANITE_CALL in tags:
        if "available_tools" in source:
            return Style("granite", (GRANITE_CALL, CALL), thinks)
        # Granite 3.1 is told to write the token, but spells out the other tag, and sorts its keys.
        return Style("granite", (CALL, GRANITE_CALL), thinks, name_last=True)
    if CALL in source and FUNCTION in source and PARAMETER in source:
        return Style("xml", (CALL, FUNCTION), thinks)  # Qwen3-Coder at times leaves out the outer tag
    if all(tag in source for tag in (CALL, *GLM)):
        return Style("glm", (CALL,), thinks)
    return Style("json", (CALL,), thinks, native=END_CALL in source and '"name' in source and "<arg_key" not in source)


class Tag(str):
    """Structure in a reply, as opposed to text that only spells it."""

    __slots__ = ()


class Scanner:
    """Cuts a reply into text and tags. A tag that has a token is known by its id alone; the others, by spelling."""

    def __init__(self, tokenizer: Tokenizer, style: Style, calls: bool, starts_text: bool) -> None:
        names = [*HARMONY] if style.kind == "harmony" else [*style.openers, END_CALL] if calls else []
        names += GLM if calls and style.kind == "glm" else ()
        names += [tag for tag in (THINK, END_THINK) if style.thinks or tag in tokenizer.tags]
        self._by_id = {tokenizer.tags[name]: Tag(name) for name in names if name in tokenizer.tags}
        self._finder = Finder([name for name in names if name not in tokenizer.tags])
        self._characters = Detokenizer(tokenizer, starts_text)

    def push(self, token: int) -> list[str]:
        if token in self._by_id:
            return [*self.finish(), self._by_id[token]]
        return list(self._cut(self._characters.push(token)))

    def finish(self) -> list[str]:
        return [part for part in (*self._cut(self._characters.finish()), self._finder.finish()) if part]

    def _cut(self, text: str) -> Iterator[str]:
        while text:
            before, tag, text = self._finder.push(text)
            if before:
                yield before
            if tag:
                yield Tag(tag)
