"""Workloads for any OpenAI-compatible server on this machine. Prompts are token ids, so all do the same work."""

import http.client
import json
import random
import statistics
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain, cycle
from typing import Literal

INCIDENT_S = 60
MAX_INCIDENT_REQUESTS = 2000


@dataclass
class Reply:
    outcome: Literal["ok", "refused", "gave_up", "broken"]
    prompt_tokens: int
    sent: float
    ended: float = 0.0
    cached_tokens: int = 0


class Load:
    def __init__(self, port: int, vocabulary: int = 49000, context: int = 128, models: Iterable[str] = ()) -> None:
        """Requests name `models` in turn, or else the server's first."""
        self.port = port
        self.vocabulary = vocabulary
        self.context = context
        self.rng = random.Random()
        link = http.client.HTTPConnection("127.0.0.1", port, timeout=10)
        link.request("GET", "/v1/models")
        first = json.load(link.getresponse())["data"][0]["id"]
        self.models = cycle(models or [first])
        span([self.complete(self.prompt(32), 8)])

    def prompt(self, length: int) -> list[int]:
        return [self.rng.randrange(200, self.vocabulary) for _ in range(length)]

    def complete(self, prompt: list[int], max_tokens: int, patience_s: float = 300.0) -> Reply:
        """The client gives up after `patience_s` with no first token."""
        body = {"model": next(self.models), "prompt": prompt, "max_tokens": max_tokens, "temperature": 0}
        body |= {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
        reply = Reply("broken", len(prompt), time.perf_counter())
        has_token = False
        link = http.client.HTTPConnection("127.0.0.1", self.port, timeout=patience_s)
        try:
            link.request("POST", "/v1/completions", json.dumps(body), {"content-type": "application/json"})
            connection = link.sock
            response = link.getresponse()
            if response.status in (429, 503) and response.getheader("retry-after"):
                reply.outcome = "refused"
            while response.status == 200 and reply.outcome != "ok":
                connection.settimeout(300 if has_token else max(reply.sent + patience_s - time.perf_counter(), 0.001))
                line = response.readline()
                if not line or line.startswith(b"data: [DONE]"):
                    break
                if line.startswith(b"data: "):
                    event = json.loads(line[6:])
                    has_token |= any(it.get("text") or it.get("finish_reason") for it in event.get("choices", []))
                    if (event.get("usage") or {}).get("completion_tokens") == max_tokens:
                        reply.outcome = "ok"
                        reply.cached_tokens = (event["usage"].get("prompt_tokens_details") or {}).get(
                            "cached_tokens", 0
                        )
        except TimeoutError:
            reply.outcome = "gave_up"
        except (OSError, http.client.HTTPException):
            pass
        finally:
            link.close()
        reply.ended = time.perf_counter()
        return reply

    def decode(self) -> float:
        """Tokens a second for one stream: a 128-token reply less a 1-token reply, so holding back gains nothing."""

        def seconds(max_tokens: int) -> float:
            return span([self.complete(self.prompt(self.context), max_tokens)])

        return 127 / statistics.median(seconds(128) - seconds(1) for _ in range(5))

    def long(self) -> float:
        """As `decode`, after 8,000 tokens. They come from the cache, since computing them varies by more than the
        reply takes."""
        prompt = self.prompt(8000)
        span([self.complete(prompt, 1, patience_s=3600)])
        pairs = [(span([self.complete(prompt, 128)]), span([self.complete(prompt, 1)])) for _ in range(3)]
        return 127 / statistics.median(whole - first for whole, first in pairs)

    def prefill(self) -> float:
        """Prompt tokens a second, for one prompt of 2,048 at a time."""
        return statistics.median(2048 / span([self.complete(self.prompt(2048), 1)]) for _ in range(3))

    def batch(self) -> float:
        """Output tokens a second, for 32 requests, 16 at once, of 256 tokens in and 128 out."""
        with ThreadPoolExecutor(16) as pool:
            prompts = [self.prompt(256) for _ in range(32)]
            return 32 * 128 / span(pool.map(lambda prompt: self.complete(prompt, 128), prompts))

    def converse(self, opening: list[int], turns: int) -> list[Reply]:
        """Each turn resends all before it and 96 tokens more, and gets 32."""
        said = opening + self.prompt(96 * turns)
        return [self.complete(said[: len(opening) + 96 * turn], 32) for turn in range(1, turns + 1)]

    def chat(self) -> float:
        """Turns a second, for 8 conversations at once of 4 turns each, which share 512 tokens."""
        with ThreadPoolExecutor(8) as pool:
            return 32 / span(chain.from_iterable(pool.map(self.converse, [self.prompt(512)] * 8, [4] * 8)))

    def incident(self, capacity: float, overload: float, patience_s: float) -> dict[str, float]:
        """A minute of long prompts at `overload` times `capacity`. Arrivals do not wait for answers."""
        with ThreadPoolExecutor(512) as pool:
            start = time.perf_counter()
            due = 0.0
            pending = []
            while due < INCIDENT_S:
                prompt = self.prompt(self.rng.randrange(1024, 3072))
                time.sleep(max(0.0, start + due - time.perf_counter()))
                pending.append(pool.submit(self.complete, prompt, 8, patience_s))
                due += self.rng.expovariate(overload * capacity / 2048)
                if len(pending) == MAX_INCIDENT_REQUESTS:
                    break
        replies = [future.result() for future in pending]
        served = sum(reply.prompt_tokens for reply in replies if reply.outcome == "ok")
        return {
            "offered": sum(reply.prompt_tokens for reply in replies) / INCIDENT_S / capacity,
            "goodput": served / max(INCIDENT_S, max(reply.ended for reply in replies) - start) / capacity,
            **{it: sum(reply.outcome == it for reply in replies) for it in ("ok", "refused", "gave_up", "broken")},
            "slowest_refusal_s": max((it.ended - it.sent for it in replies if it.outcome == "refused"), default=0),
        }


def span(replies: Iterable[Reply]) -> float:
    """From the first request to the last answer. All must have succeeded."""
    replies = list(replies)
    if any(reply.outcome != "ok" for reply in replies):
        raise RuntimeError(f"not every request was served: {[reply.outcome for reply in replies]}")
    return max(reply.ended for reply in replies) - min(reply.sent for reply in replies)
