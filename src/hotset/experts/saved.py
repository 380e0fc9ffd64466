"""A model's hot set between runs: each expert's probability of use, from which caches of any size can be filled."""

import hashlib
import logging
import struct
import zlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from platformdirs import user_cache_path

from hotset.plan.ops import Plan, Route
from hotset.weights.storage import whole_file

log = logging.getLogger(__name__)

MAGIC = b"hotset\0H"
VERSION = 1
_HEADER = struct.Struct("<8sI16sI")  # magic, version, the model's key, and a CRC-32 of the float32 probs that follow
_SAMPLE_BYTES = 1 << 16


class SavedHotSet:
    """The file in the user's cache folder that keeps one model's hot set.

    It is keyed by the model's shape and a sample of its routers, so it follows a file that is moved or requantised.
    """

    def __init__(self, plan: Plan) -> None:
        counts = [len(op.experts) for op in plan.expert_layers]
        routers = [op.router for op in plan.ops if isinstance(op, Route)]
        digest = hashlib.sha256(repr(counts).encode())
        for router in routers[:1] + routers[-1:]:
            sample = np.empty(min(router.nbytes, _SAMPLE_BYTES), np.uint8)
            router.read_into(sample)
            digest.update(sample.data)
        self._key = digest.digest()[:16]
        self._count = sum(counts)
        self.path: Path = user_cache_path("hotset") / "hot-sets" / f"{self._key.hex()}.bin"

    def load(self) -> NDArray[np.float32] | None:
        """The saved probs, by key. None if there are none, or with a warning if they cannot be used."""
        try:
            with self.path.open("rb") as file:
                header = file.read(_HEADER.size)
                body = file.read(4 * self._count + 1)  # one byte more shows a file that is too long
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            cause = error.strerror
        else:
            if header == self._header(body) and len(body) == 4 * self._count:
                probs = np.frombuffer(body, "<f4")
                if ((probs >= 0) & (probs <= 1)).all():
                    return probs
            cause = "it is damaged, or from another version of hotset"
        log.warning("Ignoring the saved hot set %s: %s. A new one is saved on exit.", self.path, cause)
        return None

    def save(self, probs: NDArray[np.float32]) -> None:
        if not probs.any():
            return
        body = np.minimum(probs, 1).astype("<f4").tobytes()
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with whole_file(self.path) as file:
                file.write(self._header(body) + body)
        except OSError as error:
            log.warning("The hot set could not be saved in %s (%s).", self.path.parent, error.strerror)

    def _header(self, body: bytes) -> bytes:
        return _HEADER.pack(MAGIC, VERSION, self._key, zlib.crc32(body))
