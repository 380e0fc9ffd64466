"""Turns a regular expression into a terminal, for bare text or for the inside of a JSON string."""

from collections.abc import Callable

from hotset.text.grammar.lark import EVERYTHING, Lark, Ranges, either, repeat
from hotset.text.grammar.regex_syntax import Characters, Group, Lookahead, Node, Repeat, parse

Spell = Callable[[Ranges], str]  # gives a terminal for every spelling of one of these characters

_EMPTY = '""'


def translate(lark: Lark, spell: Spell, source: str, whole: bool) -> tuple[str, bool]:
    """Gives a terminal, and whether it is exact. If not, it allows more than the expression, and never less.

    With `whole` the expression must match all of the text. Otherwise it may match anywhere, as in JSON Schema.
    """
    lark.spend(20 * len(source))
    translator = _Translator(lark, spell)
    around = _EMPTY if whole else translator.anything
    options = [translator.search(branch, around) for branch in parse(source).branches]
    return lark.terminal(either(options)), translator.exact


class _Translator:
    """Turns a parsed expression into a terminal.

    It works from right to left, since an anchor or a lookahead is a condition on all the text that follows it.
    """

    def __init__(self, lark: Lark, spell: Spell) -> None:
        self.exact = True
        self.anything = lark.terminal(f"{spell(EVERYTHING)}*")
        self._lark = lark
        self._spell = spell

    def search(self, branch: list[Node], around: str, depth: int = 0) -> str:
        """Lets `around` come before the branch, unless it is anchored."""
        self._lark.spend(len(branch))
        first = branch[0] if branch else None
        if isinstance(first, Group) and _has(first, "start") and depth < 32:
            return either(self.search([*inner, *branch[1:]], around, depth + 1) for inner in first.branches)
        index = next((index for index, node in enumerate(branch) if not isinstance(node, Lookahead)), 0)
        anchored = around == _EMPTY or branch[index : index + 1] == ["start"]
        return f"{_EMPTY if anchored else around} {self._sequence(branch, around, anchored)}"

    def _sequence(self, nodes: list[Node], rest: str, at_start: bool) -> str:
        """Gives the nodes and then `rest`. `at_start` says that no text comes before them."""
        leading = next(
            (index for index, node in enumerate(nodes) if node != "start" and not isinstance(node, Lookahead)), None
        )
        parts = [rest]  # in reverse
        for index, node in reversed(list(enumerate(nodes))):
            first = at_start and (leading is None or index <= leading)
            if node == "start":
                self.exact &= first
            elif node == "end":
                self.exact &= parts in ([self.anything], [_EMPTY])
                parts = [_EMPTY]
            elif isinstance(node, Lookahead):
                parts = [self._ahead(node, self._joined(parts), first)]
            elif isinstance(node, Group) and _has(node, "start", "end", Lookahead):
                after = self._joined(parts)
                parts = [self._lark.terminal(either(self._sequence(one, after, first) for one in node.branches))]
            elif isinstance(node, Repeat) and (node.least, node.most) == (0, 1) and _has(node.node, "end", Lookahead):
                after = self._joined(parts)
                parts = [self._lark.terminal(either([after, self._sequence([node.node], after, first)]))]
            else:
                parts.append(self._plain(node))
        return self._joined(parts)

    def _joined(self, parts: list[str]) -> str:
        return parts[0] if len(parts) == 1 else self._lark.terminal(" ".join(reversed(parts)))

    def _ahead(self, node: Lookahead, rest: str, at_start: bool) -> str:
        was_exact = self.exact
        self.exact = True
        condition = either(self._sequence(branch, self.anything, at_start) for branch in node.group.branches)
        usable = self.exact or not node.negative  # to forbid too much would be to allow too little
        self.exact &= was_exact
        return self._lark.terminal(f"{rest} & {'~' * node.negative}{condition}") if usable else rest

    def _plain(self, node: Node) -> str:
        """Translates a node whatever surrounds it, and so drops the conditions in it."""
        if isinstance(node, Characters):
            self._lark.spend(10 * len(node.ranges))
            return self._spell(node.ranges)
        if isinstance(node, Group):
            return self._lark.terminal(either(" ".join(map(self._plain, one)) or _EMPTY for one in node.branches))
        if isinstance(node, Repeat):
            return f"({repeat(self._plain(node.node), node.least, node.most)})"
        self.exact = False
        return self.anything if node == "backreference" else _EMPTY


def _has(node: Node, *kinds: object) -> bool:
    if isinstance(node, Group):
        return any(_has(inner, *kinds) for branch in node.branches for inner in branch)
    if isinstance(node, Repeat):
        return _has(node.node, *kinds)
    return node in kinds or type(node) in kinds
