"""Large stretches of anonymous memory, on huge pages where the machine has them to spare."""

import contextlib
import mmap
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from hotset.host.errors import HotsetError
from hotset.host.sysfs import ROOT, read_text

HUGE_PAGE = 2 << 20


class Arena:
    """`size` zero bytes that start on a huge page's boundary. RAM is committed as they are first written.

    With `huge`, that happens 2 MiB at a time, which suits weights. Turn it off for memory that is used sparsely.
    """

    def __init__(self, size: int, huge: bool = True) -> None:
        try:
            # Private, because the kernel backs a shared mapping as a file, under other rules for huge pages.
            mapping = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except (OSError, OverflowError) as error:
            raise HotsetError(
                f"Could not reserve {size / 2**30:,.1f} GiB of RAM ({error}). "
                "Free some memory, raise `ulimit -v`, lower --ctx, or use a smaller model."
            ) from error
        whole = np.frombuffer(mapping, np.uint8)
        start = -whole.ctypes.data % HUGE_PAGE
        self.address: int = whole.ctypes.data + start
        self.array: NDArray[np.uint8] = whole[start : start + size]
        with contextlib.suppress(OSError):  # a kernel without huge pages refuses either advice
            if not huge:
                mapping.madvise(mmap.MADV_NOHUGEPAGE)
            elif huge_pages_are_cheap(size):
                mapping.madvise(mmap.MADV_HUGEPAGE)

    def close(self) -> None:
        """Gives the memory back. Views of `array` keep it mapped until the last of them is gone."""
        self.address = 0
        self.array = np.empty(0, np.uint8)


def huge_pages_are_cheap(size: int, root: Path = ROOT) -> bool:
    """Says whether to ask for huge pages for `size` bytes.

    Asking makes each page fault compact memory until it has a huge page, which on a fragmented machine can turn
    seconds of loading into minutes. So free huge blocks must cover half the size, unless faults never compact.
    """
    settings = root / "sys/kernel/mm/transparent_hugepage"
    if "[madvise]" not in read_text(settings / "enabled"):
        return False  # they come unasked, or not at all
    if any(mode in read_text(settings / "defrag") for mode in ("[defer]", "[never]")):
        return True
    free = 0
    for zone in read_text(root / "proc/buddyinfo").splitlines():
        for order, count in enumerate(zone.split()[4:]):  # its free blocks of 2**order pages
            block_bytes = mmap.PAGESIZE << order
            if block_bytes >= HUGE_PAGE:
                free += block_bytes * int(count)
    return 2 * free >= size
