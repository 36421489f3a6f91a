"""The client for asyncio."""

import asyncio
from collections.abc import Sequence
from typing import Any, Self, Unpack

import grpc

from bulkhead import _wire
from bulkhead._errors import BulkheadError, typed
from bulkhead._progress import Progress, Retries
from bulkhead._routers import Routers, Tour
from bulkhead._types import ChatOptions, Message, Model, Options, Output, Prompt

UNARY_TIMEOUT_S = 120.0


class AsyncStream:
    """An admitted request's output, part by part. Closing it, or dropping it, cancels the request."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._call: Any = None

    @property
    def id(self) -> str:
        """What the server's logs know it by."""
        return self._progress.id

    @property
    def seed(self) -> int:
        return self._progress.seed

    @property
    def model(self) -> tuple[str, str]:
        """The name and the version of the model or the adapter that serves it."""
        return self._progress.model, self._progress.model_version

    async def collect(self) -> list[Output]:
        """The rest of each choice."""
        wholes = [Output(index) for index in range(self._progress.choices)]
        async for part in self:
            wholes[part.index].extend(part)
        return wholes

    def close(self) -> None:
        self._progress.unfinished.clear()
        if self._call is not None:
            self._call.cancel()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Output:
        while self._progress.unfinished:
            if part := await self._read():
                return part
        raise StopAsyncIteration

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    async def _read(self) -> Output | None:
        try:
            self._call = self._call or self._progress.call()
            if (response := await self._call.read() or None) is None:
                self._call = None
            return self._progress.take(response)
        except (grpc.RpcError, BulkheadError) as error:
            self._call = None
            # Another thread or task may have closed it.
            if self._progress.unfinished or not self.id:
                await asyncio.sleep(
                    self._progress.wait_after(error if isinstance(error, BulkheadError) else typed(error))
                )
            return None


class AsyncClient:
    """`address` is a host and a port, after `https://` for TLS. `authority` is a private one's certificate, as PEM.

    Give several routers' addresses with commas between, and it moves on to the next whenever one is unavailable.
    A refused request is sent again up to `retries` times, each time after the wait that the server named.
    """

    def __init__(
        self,
        address: str = "127.0.0.1:8001",
        *,
        api_key: str | None = None,
        retries: int = 2,
        authority: bytes | None = None,
    ) -> None:
        self._routers = Routers(grpc.aio, address, authority)
        self._api_key = api_key
        self._retries = retries

    async def stream(self, prompt: Prompt, **options: Unpack[Options]) -> AsyncStream:
        """Returns once the request is admitted."""
        stream = AsyncStream(Progress(self._routers, prompt, options, self._api_key, self._retries))
        while not stream.id:
            await stream._read()
        return stream

    async def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Output:
        """The whole of the first choice. A stream's `collect` gives all of them."""
        async with await self.stream(prompt, **options) as stream:
            return (await stream.collect())[0]

    async def tokenize(
        self,
        prompt: str | Sequence[Message],
        *,
        add_special_tokens: bool = True,
        model: str = "",
        **options: Unpack[ChatOptions],
    ) -> list[int]:
        return list(
            (
                await self._ask("Tokenize", model=model, **_wire.tokenize_fields(prompt, add_special_tokens, options))
            ).token_ids
        )

    async def detokenize(self, token_ids: list[int], *, keep_special_tokens: bool = False, model: str = "") -> str:
        return str(
            (
                await self._ask("Detokenize", token_ids=token_ids, keep_special_tokens=keep_special_tokens, model=model)
            ).text
        )

    async def flush_cache(self) -> None:
        """This and the aborts take the admin key."""
        await self._ask("FlushCache")

    async def abort(self, request_id: str) -> int:
        """Returns the number of choices that one router has ended."""
        return int((await self._ask("Abort", id=request_id)).aborted)

    async def abort_all(self) -> int:
        return int((await self._ask("Abort", all=True)).aborted)

    async def model(self, name: str = "") -> Model:
        reply = await self._ask("GetModel", model=name)
        return Model(reply.name, reply.max_context, reply.vocabulary_size, reply.version)

    async def close(self) -> None:
        for channel in self._routers.channels:
            await channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _ask(self, method: str, **fields: Any) -> Any:
        retries = Retries(Tour(self._routers), self._retries, UNARY_TIMEOUT_S)
        while True:
            try:
                call = retries.tour.stub(method)
                metadata = tuple(_wire.metadata(self._api_key).items())
                return await call(_wire.message(method, **fields), timeout=retries.time_left(), metadata=metadata)
            except grpc.RpcError as error:
                await asyncio.sleep(retries.wait_after(typed(error)))
