"""When to try again, and with what. It does no I/O, so the two clients share it."""

import math
import time
from typing import Any

from bulkhead import _wire
from bulkhead._errors import BulkheadError, Overloaded, Unavailable
from bulkhead._routers import Routers, Tour
from bulkhead._types import Options, Output, Prompt

# After a failure for which the server gave no time.
BACKOFF_S = 0.2
# Whatever a server or a proxy asks for.
LONGEST_WAIT_S = 60.0
# A stream that has been broken for this long, with no new token, is given up.
RESUME_FOR_S = 60.0


class Retries:
    def __init__(self, tour: Tour, count: float, timeout: float | None = None) -> None:
        self.tour = tour
        self.left = count
        self.deadline = math.inf if timeout is None else time.monotonic() + timeout

    def time_left(self) -> float | None:
        return None if self.deadline == math.inf else self.deadline - time.monotonic()

    def wait_after(self, error: BulkheadError) -> float:
        """The seconds until it is worth trying again. It raises the error if that will never be in time."""
        if self.tour.moves_on(error):
            return 0
        wait = min(error.retry_after or BACKOFF_S, LONGEST_WAIT_S)
        self.left = self.left - 1
        if not isinstance(error, Overloaded | Unavailable) or self.left < 0 or time.monotonic() + wait > self.deadline:
            raise error from None
        return wait


class Progress:
    """One request's seed and its tokens so far. After a break, each choice has a call of its own, in turn."""

    def __init__(self, routers: Routers, prompt: Prompt, options: Options, api_key: str | None, retries: int) -> None:
        self.request = _wire.generate_request(prompt, options)
        self.retries = Retries(Tour(routers), retries, options.get("timeout"))
        named = {"traceparent": options.get("traceparent"), "x-request-id": options.get("request_id")}
        self.metadata = _wire.metadata(api_key) | {name: value for name, value in named.items() if value}
        self.id = ""
        self.seed = 0
        self.model = self.model_version = ""
        # By choice. None has the stream's last, for a choice that has not begun.
        self.receipts: dict[int | None, bytes] = {}
        self.choices = options.get("n") or 1
        self.unfinished: dict[int, list[int]] = {}
        self.first_in_call = 0
        self.resuming: Retries | None = None

    def call(self) -> Any:
        generate = self.retries.tour.stub("Generate")
        request = type(self.request)()
        request.CopyFrom(self.request)
        if self.id:
            self.first_in_call, tokens = next(iter(self.unfinished.items()))
            request.ClearField("n")
            request.resume_token_ids.extend(tokens)
            request.resume_receipt = self.receipts.get(self.first_in_call, self.receipts[None])
            request.sampling.seed = (self.seed + self.first_in_call) % 2**64
            request.echo = request.echo and not tokens
        return generate(request, timeout=self.retries.time_left(), metadata=tuple(self.metadata.items()))

    def take(self, response: Any) -> Output | None:
        """`response` is None at the end of a call."""
        if response is None:
            if self.first_in_call in self.unfinished or not self.id:
                raise Unavailable("the stream ended before its last response")
            return None
        if response.HasField("seed"):
            if not self.id:
                self.id = response.id
                self.seed = response.seed
                self.model, self.model_version = response.model, response.model_version
                self.receipts[None] = response.receipt
                self.metadata["x-request-id"] = response.id
                self.unfinished = {index: [] for index in range(self.choices)}
            return None
        part = _wire.output(response, self.first_in_call + response.index)
        self.resuming = None
        self.receipts[None] = self.receipts[part.index] = response.receipt
        self.unfinished[part.index] += [token.id for token in part.tokens]
        if part.finish_reason:
            del self.unfinished[part.index]
        return part

    def wait_after(self, error: BulkheadError) -> float:
        if self.id and self.resuming is None:
            time_left = self.retries.time_left()
            self.resuming = Retries(
                self.retries.tour, math.inf, RESUME_FOR_S if time_left is None else min(RESUME_FOR_S, time_left)
            )
        return (self.resuming or self.retries).wait_after(error)
