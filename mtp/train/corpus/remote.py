"""Generating a corpus's texts with an OpenAI-compatible server. Its prompts are token ids."""

import os
import random
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from threading import Event
from typing import Any, TypeVar
from urllib.parse import urlsplit

import urllib3
from transformers import PreTrainedTokenizerBase
from urllib3.exceptions import HTTPError, ReadTimeoutError

from mtp.train.corpus.dialogue import Dialogues, Write
from mtp.train.corpus.shards import Text

Item = TypeVar("Item")

KEY_VARIABLE = "MTP_SERVER_KEY"
CONCURRENT_REQUESTS = 64
# A script may stop writing at any token, and what was asked for beyond that is wasted.
_CHUNK_TOKENS = 32
_TIMEOUT_SECONDS = 900
_RETRIES, _BACKOFF_SECONDS = 3, 1.0
_BUSY = (429, 500, 502, 503, 504)


class _OutOfTimeError(Exception):
    pass


class RemoteGenerator:
    """Talks to the given address alone: it uses no proxy, and follows no redirect."""

    def __init__(
        self,
        url: str,
        model: str | None,
        tokenizer: PreTrainedTokenizerBase,
        end_ids: frozenset[int],
    ) -> None:
        self._url, address = url, urlsplit(url)
        if address.scheme not in ("http", "https") or not address.hostname:
            raise ValueError(f"--server takes a URL such as http://HOST:8000/v1, got {url!r}")
        if "@" in address.netloc or address.query:
            raise ValueError(f"--server takes a plain URL; put a key in {KEY_VARIABLE}")
        self.advance: Callable[[int], None] = lambda tokens: None
        self._model, self._tokenizer, self._end_ids = model, tokenizer, end_ids
        self._vocab_size = len(tokenizer)
        self._pool, self._abandoned = urllib3.PoolManager(maxsize=CONCURRENT_REQUESTS), Event()

    def follow(
        self, dialogues: Dialogues, count: int, length: int, rng: random.Random, deadline: float
    ) -> list[Text]:
        """Write `count` scripted texts of `length` tokens, or fewer and shorter if time is up."""
        seeds = [rng.getrandbits(63) for _ in range(count)]
        return self._each(
            seeds, lambda seed: self._follow(dialogues, length, seed, deadline), deadline
        )

    def answer(
        self, prompts: list[Text], most: int, temperature: float, seed: int, deadline: float
    ) -> list[Text]:
        """Add answers of up to `most` tokens, to as many prompts as time allows."""

        def answered(place: int) -> Text:
            prompt = prompts[place]
            answer = self._complete(prompt.tokens, most, temperature, seed + place, deadline)
            return prompt.extended(answer)

        return self._each(range(len(prompts)), answered, deadline)

    def _each(
        self, items: Sequence[Item], write: Callable[[Item], Text], deadline: float
    ) -> list[Text]:
        try:
            self._model = self._model or self._only_model(deadline)
        except _OutOfTimeError:
            return []
        pool = ThreadPoolExecutor(CONCURRENT_REQUESTS)
        futures = [pool.submit(write, item) for item in items]
        try:
            for future in as_completed(futures):
                if not isinstance(future.exception(), _OutOfTimeError):
                    self.advance(len(future.result().tokens))
        except BaseException:
            self._abandoned.set()
            raise
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        return [future.result() for future in futures if not future.exception()]

    def _follow(self, dialogues: Dialogues, length: int, seed: int, deadline: float) -> Text:
        script, rng = dialogues.script(random.Random(seed), length), random.Random(seed)
        tokens, written = list(dialogues.prefix), [False] * len(dialogues.prefix)
        want = next(script)
        while len(tokens) < length:
            asked, room = want, min(_CHUNK_TOKENS, length - len(tokens))
            try:
                chunk = (
                    self._complete(tokens, room, asked.temperature, rng.getrandbits(31), deadline)
                    if isinstance(asked, Write)
                    else [asked]
                )
            except _OutOfTimeError:
                break
            for token in chunk:
                # The API can't forbid an end token. One that isn't wanted only ends the writing.
                if not (isinstance(asked, Write) and token in self._end_ids and not asked.may_end):
                    tokens.append(token)
                    written.append(isinstance(asked, Write))
                if (want := script.send(token)) != asked:
                    break
        return Text(tokens, written)

    def _complete(
        self, prompt: list[int], most: int, temperature: float, seed: int, deadline: float
    ) -> list[int]:
        request = {
            "model": self._model,
            "prompt": prompt,
            "max_tokens": most,
            "temperature": temperature,
            "seed": seed,
            "return_token_ids": True,
        }
        reply = self._ask("completions", request, deadline)
        try:
            choice = reply["choices"][0]
            # Token ids are vLLM's extension. Text, encoded again, may split differently.
            tokens = list(choice.get("token_ids") or self._encode(choice["text"]))
            has_ended = choice.get("finish_reason") == "stop" or not tokens
            if has_ended and self._end_ids.isdisjoint(tokens[-1:]):
                own = self._tokenizer.eos_token_id
                tokens += [own] if own in self._end_ids else sorted(self._end_ids)[:1]
        except (AttributeError, LookupError, TypeError) as error:
            raise self._not_openai("completions") from error
        if not tokens or not all(type(t) is int and 0 <= t < self._vocab_size for t in tokens):
            raise ValueError(
                f"{self._url} wrote no tokens, or some that this model lacks; serve the model "
                "that the head is for"
            )
        return tokens[:most]

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False))

    def _only_model(self, deadline: float) -> str:
        reply = self._ask("models", None, deadline)
        try:
            names = [str(model["id"]) for model in reply["data"]]
        except (LookupError, TypeError) as error:
            raise self._not_openai("models") from error
        if len(names) != 1:
            raise ValueError(f"{self._url} serves the models {names}; name one with --server-model")
        return names[0]

    def _ask(self, route: str, request: dict[str, Any] | None, deadline: float) -> Any:
        def is_over() -> bool:
            return time.monotonic() >= deadline or self._abandoned.is_set()

        class Retry(urllib3.Retry):
            def is_exhausted(self) -> bool:
                return super().is_exhausted() or is_over()

        seconds = min(deadline - time.monotonic(), _TIMEOUT_SECONDS)
        if seconds <= 0 or is_over():
            raise _OutOfTimeError
        key = os.environ.get(KEY_VARIABLE, "").strip()
        try:
            response = self._pool.request(
                "GET" if request is None else "POST",
                f"{self._url.rstrip('/')}/{route}",
                json=request,
                headers={"Authorization": f"Bearer {key}"} if key else {},
                timeout=seconds,
                redirect=False,
                retries=Retry(
                    _RETRIES,
                    allowed_methods=None,
                    status_forcelist=_BUSY,
                    backoff_factor=_BACKOFF_SECONDS,
                    raise_on_status=False,
                    respect_retry_after_header=False,  # It could be past the deadline.
                ),
            )
        except HTTPError as error:
            cause = getattr(error, "reason", error)
            if isinstance(cause, ReadTimeoutError) and is_over():
                raise _OutOfTimeError from error
            raise self._fault(f"can't be reached ({cause})") from error
        if response.status != 200:
            body = " ".join(response.data.decode(errors="replace").split())[:200]
            raise self._fault(f"answered {response.status} for /{route} ({body})")
        try:
            return response.json()
        except ValueError as error:
            raise self._not_openai(route) from error

    def _fault(self, fault: str) -> ConnectionError:
        return ConnectionError(
            f"{self._url} {fault}; check the server, that the URL ends in /v1, and any key in "
            f"{KEY_VARIABLE}. The same command resumes"
        )

    def _not_openai(self, route: str) -> ValueError:
        return ValueError(
            f"{self._url} gave no OpenAI-style answer for /{route}; give the URL that ends in /v1"
        )
