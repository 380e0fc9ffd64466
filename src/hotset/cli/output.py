"""Prints replies and tables."""

import re
import sys
import textwrap
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from hotset.host.terminal import escaped_line

if TYPE_CHECKING:
    from hotset.engine.events import Result
    from hotset.engine.stream import Stream

Rows = Sequence[tuple[str, str]]


def print_reply(stream: "Stream") -> "Result":
    """Shows the text as it comes, and any reasoning on standard error."""
    thinking = False
    with stream:
        while True:
            event = next(stream)
            thinking = thinking or bool(event.reasoning)
            if thinking:
                thinking = not (event.text or event.last)
                print(event.reasoning, end="" if thinking else "\n\n", file=sys.stderr, flush=True)
            print(event.text, end="\n" if event.last else "", flush=True)
            if event.result is not None:
                return event.result


def shown(rows: Sequence[Sequence[str]]) -> Sequence[Sequence[str]]:
    """Escapes cells for a terminal, so that a name can neither shift its column nor pass for another row."""
    return [list(map(escaped_line, row)) for row in rows] if sys.stdout.isatty() else rows


def table(rows: Rows) -> str:
    width = max(len(label) for label, _ in rows)
    return "\n".join(f"{label:<{width}}  {value}".rstrip() for label, value in shown(rows))


def columns(rows: Sequence[Sequence[str]]) -> str:
    rows = shown(rows)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def print_stats(stats: Mapping[str, Any]) -> None:
    """Leaves out what does not apply."""

    def row(label: str, key: str, form: str) -> list[tuple[str, str]]:
        return [] if stats[key] is None else [(label, form.format(stats[key], **stats))]

    terms, kept = stats["terms_ms"] or {}, stats["acceptance"]
    rows = [
        *row("device", "device", "{}, {isa}"),
        *row("prefill", "prefill_tok_s", "{:.1f} tok/s, {prompt_tokens} tokens, {cached_tokens} cached"),
        *row("first token", "first_token_ms", "{:.0f} ms"),
        *row("decode", "decode_tok_s", "{:.1f} tok/s, {generated_tokens} tokens"),
        *row("tokens a step", "tokens_per_round", "{:.2f}"),
        *([("drafts", f"{stats['accepted_tokens']} of {stats['drafted_tokens']} kept")] if kept else []),
        *([("  by position", " ".join(f"{share:.0%}" for share in kept))] if kept else []),
        *row("hit rate", "hit_rate", "{:.1%}"),
        *row("hit rate in RAM", "ram_hit_rate", "{:.1%}"),
        *row("disk", "disk_gb_s", "{:.2f} GB/s"),
        *row("pool", "pool_gb_s", "{:.1f} GB/s"),
        *row("link", "link_gb_s", "{:.1f} GB/s"),
        *row("round", "round_ms", "{:8.3f} ms"),
    ]
    parts = terms | {"all terms": sum(terms.values())} if terms else {}
    rows += [(f"  {term}", f"{ms:8.3f} ms  {ms / stats['round_ms']:6.1%}") for term, ms in parts.items()]
    print(table(rows), file=sys.stderr)


def markdown_table(rows: Sequence[Sequence[str]]) -> str:
    """The first row is the head. Whatever a cell holds stays text."""
    head, *body = ([re.sub(r"([\\|`*_<\[&])", r"\\\1", " ".join(cell.split())) for cell in row] for row in rows)
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *body))


def paragraph(text: str) -> str:
    return textwrap.fill(text, 116, subsequent_indent="  ", break_on_hyphens=False)


def print_report(*blocks: str, warnings: Sequence[str]) -> None:
    listed = "\n".join(paragraph(f"Warning: {warning}") for warning in warnings)
    print("\n\n".join(block for block in (*blocks, listed) if block))
