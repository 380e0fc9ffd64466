"""A model's hot set between runs: each expert's chance of use, from which caches of any size can be filled."""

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

MAGIC, VERSION = b"hotset\0H", 1
_HEADER = struct.Struct("<8sI16sI")  # magic, version, the model's key, and a CRC-32 of the float32 chances that follow
_SAMPLE_BYTES = 1 << 16


class SavedHotSet:
    """Keyed by the model's shape and a sample of its routers, so it follows a file that is moved or requantised."""

    def __init__(self, plan: Plan) -> None:
        counts = [len(op.experts) for op in plan.expert_layers]
        routers = [op.router for op in plan.ops if isinstance(op, Route)]
        digest = hashlib.sha256(repr(counts).encode())
        for router in routers[:1] + routers[-1:]:
            router.read_into(sample := np.empty(min(router.nbytes, _SAMPLE_BYTES), np.uint8))
            digest.update(sample.data)
        self._key, self._count = digest.digest()[:16], sum(counts)
        self.path: Path = user_cache_path("hotset") / "hot-sets" / f"{self._key.hex()}.bin"

    def load(self) -> NDArray[np.float32] | None:
        try:
            with self.path.open("rb") as file:
                header, body = file.read(_HEADER.size), file.read(4 * self._count + 1)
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
