"""The output items of recent responses, for clients that send only their ids back."""

import json
import threading
from collections import OrderedDict

from hotset.server.protocol.errors import ApiError
from hotset.server.protocol.wire import Json

MAX_BYTES = 32 << 20
_OVERHEAD = 256  # bytes that an entry takes besides its text


class RecentItems:
    """Keeps recent output items by id, and forgets the one that was used longest ago. Thread-safe."""

    def __init__(self) -> None:
        self._items: OrderedDict[str, str] = OrderedDict()  # as ASCII JSON, by id
        self._bytes = 0
        self._lock = threading.Lock()

    def add(self, item: Json) -> None:
        text = json.dumps(item)
        with self._lock:
            self._items[item["id"]] = text
            self._bytes += len(text) + _OVERHEAD
            while self._bytes > MAX_BYTES:
                self._bytes -= len(self._items.popitem(last=False)[1]) + _OVERHEAD

    def resolve(self, items: list[Json]) -> list[Json]:
        """Puts in each reference's place the item that it names."""
        resolved = []
        size = 0
        for index, item in enumerate(items):
            if item.get("type") == "item_reference" or (not item.get("type") and "id" in item and "role" not in item):
                text = self._find(str(item.get("id")), index)
                size += len(text)
                if size > MAX_BYTES:
                    raise ApiError(
                        400, f"The references name more than the limit of {MAX_BYTES >> 20} MiB. Send fewer."
                    )
                resolved.append(json.loads(text))
            else:
                resolved.append(item)
        return resolved

    def _find(self, name: str, index: int) -> str:
        with self._lock:
            if name not in self._items:
                raise ApiError(
                    400,
                    f"input.{index} is an item_reference to {name!r:.80}, which this server does not have: it keeps "
                    "only recent output, until it stops. Set store: false in the client, so that it sends whole items.",
                )
            self._items.move_to_end(name)
            return self._items[name]
