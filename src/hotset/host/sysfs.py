"""Reading the kernel's small files, any of which a container or a sandbox may hide."""

from pathlib import Path

ROOT = Path("/")


def read_text(path: Path) -> str:
    """Returns the file's text, or nothing if it cannot be read."""
    try:
        return path.read_text(errors="surrogateescape").strip()
    except OSError:
        return ""


def read_number(path: Path) -> int | None:
    """Returns the file's one number. None also stands for "max" and -1, the kernel's words for no limit."""
    text = read_text(path)
    return int(text) if text.isdecimal() else None


def read_fields(path: Path) -> dict[str, int]:
    """Reads lines such as "inactive_file 4096" or "MemFree: 4 kB", the latter in bytes."""
    fields = {}
    for line in read_text(path).splitlines():
        match line.split():
            case [name, number, *unit] if number.isdecimal():
                fields[name.rstrip(":")] = int(number) * (1024 if unit == ["kB"] else 1)
    return fields


def read_cpus(path: Path) -> frozenset[int]:
    """Reads a list such as "0-3,8"."""
    cpus: set[int] = set()
    for part in read_text(path).split(","):
        first, _, last = part.partition("-")
        if first.isdecimal() and (last or first).isdecimal():
            cpus.update(range(int(first), int(last or first) + 1))
    return frozenset(cpus)
