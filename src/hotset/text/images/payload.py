"""The bytes of an image's file, from the text that a client sent."""

import base64
import re
from urllib.parse import unquote, unquote_to_bytes

from hotset.host.errors import HotsetError

MAX_BYTES = 24 << 20  # of one file

# Clients add a second header to what already has one.
_HEADERS = re.compile(r"(?:\s*data:([^,]{0,200}),){1,3}", re.IGNORECASE)
_PYTHON_BYTES = re.compile(r"b'(.*)'", re.DOTALL)  # what an f-string makes of `b64encode`'s result
# Base64 has no dot or colon, and only a JPEG's begins with a slash.
_ADDRESS = re.compile(r"\s*/(?!9j/)|[^.:]{0,2000}[.:]")
_STANDARD_ALPHABET = bytes.maketrans(b"-_", b"+/")


class ImageError(HotsetError):
    """An image cannot be read. The `cause` is a clause that begins with "it"."""

    def __init__(self, cause: str, remedy: str = "Save it again as a PNG or a JPEG") -> None:
        super().__init__(f"The image cannot be read: {cause}. {remedy}.")
        self.cause = cause
        self.remedy = remedy

    def naming(self, what: object) -> HotsetError:
        return HotsetError(f"{what} cannot be read: {self.cause}. {self.remedy}.")


def is_address(text: str) -> bool:
    """Whether a text says where an image is, as a URL or a path, and does not hold it."""
    return not _HEADERS.match(text) and _ADDRESS.match(text) is not None


def payload_bytes(text: str) -> bytes:
    """Reads a data URL or bare base64. The media type is ignored, since clients often state the wrong one."""
    if len(text) > 2 * MAX_BYTES:
        raise _too_large()
    if header := _HEADERS.match(text):
        text = text[header.end() :]
        if "base64" not in header[1].lower() and text.startswith(("%", "GIF8", "RIFF", "<")):
            return unquote_to_bytes(text.encode(errors="replace"))
    if quoted := _PYTHON_BYTES.fullmatch(text):
        text = quoted[1].replace("\\n", "")
    try:
        digits = unquote(text).encode("ascii").translate(_STANDARD_ALPHABET, b" \t\r\n").rstrip(b"=")
        return base64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)
    except ValueError:
        raise ImageError("it is not valid base64", "Send it as data:image/png;base64,DATA") from None


def check_bytes(data: bytes) -> None:
    if len(data) > MAX_BYTES:
        raise _too_large()


def _too_large() -> ImageError:
    return ImageError(f"it is larger than the limit of {MAX_BYTES >> 20} MiB", "Scale it down, or save it as a JPEG")
