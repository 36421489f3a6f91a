"""The routers of one cluster, and which of them is in use."""

from typing import Any

from bulkhead import _wire
from bulkhead._errors import BulkheadError, Unavailable


class Routers:
    def __init__(self, library: Any, addresses: str, authority: bytes | None) -> None:
        self.channels = [_wire.open_channel(library, address.strip(), authority) for address in addresses.split(",")]
        self.present = 0


class Tour:
    """One request's way round them."""

    def __init__(self, routers: Routers) -> None:
        self.routers = routers
        self.index = routers.present
        self.failures = 0

    def stub(self, method: str) -> Any:
        return _wire.stub(self.routers.channels[self.index], method)

    def moves_on(self, error: BulkheadError) -> bool:
        """Whether there is another router to try at once. After a whole round, it is time to wait."""
        if not isinstance(error, Unavailable):
            return False
        count = len(self.routers.channels)
        self.failures = self.failures + 1
        self.routers.present = self.index = (self.index + 1) % count
        return self.failures % count != 0
