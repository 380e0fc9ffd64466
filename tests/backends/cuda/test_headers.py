"""The kernels and the native doorbell see the records as Python defines them."""

import subprocess

from hotset.backends.cuda import headers
from hotset.backends.cuda.sources import SOURCES
from hotset.backends.gpu import mailbox


def test_the_mailbox_header_is_current():
    assert (SOURCES / "mailbox.h").read_text() == headers.mailbox_header(), "run python -m hotset.backends.cuda.headers"


def test_the_plans_header_is_current():
    assert headers.PLAN_HEADER.read_text() == headers.plan_header(), "run python -m hotset.backends.cuda.headers"


def test_the_flags_that_the_host_raises_have_cache_lines_of_their_own():
    offsets = [mailbox.MAIL.fields[name][1] for name in ("asked", "staged", "answered", "routed")]
    assert offsets == [0, 128, 256, 384]


def test_a_compiler_puts_every_field_where_numpy_does():
    lines = [headers.mailbox_header(), headers.generated_headers()["definitions.h"]]
    for name, record in (headers.RECORDS | {"Mail": mailbox.MAIL}).items():
        for field, (dtype, offset) in record.fields.items():
            lines.append(f"static_assert(__builtin_offsetof({name}, {field}) == {offset});")
            lines.append(f"static_assert(sizeof({name}::{field}) == {dtype.itemsize});")
    command = ["c++", "-std=c++17", "-fsyntax-only", "-w", "-x", "c++", "-"]
    subprocess.run(command, input="\n".join(lines), text=True, check=True)
