"""A model as the router knows it: its tokenizer, chat template and sampling defaults."""

import json
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from typing import Annotated, Any

import msgspec
from msgspec import Meta
from tokenizers import Tokenizer

from baton_runtime.api.chat.control_tokens import ControlTokens
from baton_runtime.api.chat.templates import ChatTemplate
from baton_runtime.api.detokenize import Detokenizer, TokenPieces
from baton_runtime.api.encoding import TextTooCostly, encode, most_characters
from baton_runtime.api.errors import ApiError, invalid
from baton_runtime.api.images.scaling import placeholder_of
from baton_runtime.api.openai.requests import Fraction, GenerationRequest, Penalty, Prompts, RepetitionPenalty
from baton_runtime.api.parsers import ModelFormats
from baton_runtime.api.parsers.history import RESULT, RESULT_END
from baton_runtime.api.token_cache import TokenCache
from baton_runtime.checkpoint.generation_config import read_rules
from baton_runtime.protocol.token_ids import are_ids, first_unknown
from baton_runtime.protocol.worker_info import TokenizerFiles

MAX_CHOICES = 2048  # prompts times `n`; OpenAI's limit for the inputs of embeddings
MAX_BATCH_TOKENS = 1_200_000
MIN_CACHED_CHARACTERS = 3072  # a shorter text has little before the window that would be tokenized anyway

_DEFAULTABLE: dict[str, Any] = {
    "temperature": Annotated[float, Meta(ge=0, le=100)],
    "top_p": Fraction,
    "top_k": int,
    "min_p": Fraction,
    "presence_penalty": Penalty,
    "frequency_penalty": Penalty,
    "repetition_penalty": RepetitionPenalty,
    "max_new_tokens": Annotated[int, Meta(ge=1)],
}


class ModelFrontend:
    """Safe to use from threads, where tokenizing does not hold the interpreter."""

    def __init__(self, files: TokenizerFiles, vocab_size: int) -> None:
        self._tokenizer = Tokenizer.from_str(files.tokenizer)
        # Some checkpoints were saved with the settings of their training run.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        config = json.loads(files.tokenizer_config)
        self._tokenizer.encode_special_tokens = bool(config.get("split_special_tokens"))
        self._token_cache = TokenCache()
        self.pieces = TokenPieces(self._tokenizer)
        self._special = {name: token for token, name in self.pieces.hidden.items()}
        self.all_pieces = TokenPieces(self._tokenizer, kept=self._tokenizer.get_added_tokens_decoder())
        self._pieces_with = {frozenset[int](): self.pieces}
        self.template = ChatTemplate(files.chat_template, config)
        self.formats = ModelFormats(files, self._tokenizer, partial(self.template.render, kwargs={}))
        generation = json.loads(files.generation_config)
        self.defaults, self.rules = _sampling_defaults(generation), read_rules(generation)
        self.eos = files.eos_token_ids
        self.biases = {token: -100.0 for token in sorted(self.rules.banned(self.eos)) if token < vocab_size}
        self.vocab_size, self.pooling = vocab_size, files.pooling
        self.image_rules = rules = files.images
        self.image_placeholder = self.image_token_text(placeholder_of(rules)) if rules else "<image>"
        listed = {*(config.get("chat_control_tokens") or ()), RESULT, RESULT_END, self.image_placeholder}
        self.controls = ControlTokens(self._tokenizer, self.template.own_text, listed, self.formats.markers)

    def image_token_text(self, token: int) -> str:
        return self._tokenizer.id_to_token(token) or "<image>"

    def pieces_with(self, kept: frozenset[int]) -> TokenPieces:
        if kept not in self._pieces_with:
            self._pieces_with[kept] = TokenPieces(self._tokenizer, kept)
        return self._pieces_with[kept]

    def stop_strings(self, request: GenerationRequest) -> list[str]:
        given = self.rules.stop_strings if request.stop is None else request.stop
        return [string for string in ([given] if isinstance(given, str) else given or []) if string]

    def special_ids(self, names: list[str]) -> list[int]:
        return [self._special[name] for name in names if name in self._special]

    def encode(
        self, text: str, param: str, limit: int, *, add_special_tokens: bool, scope: bytes | None = None
    ) -> list[int] | None:
        """None if it has far more tokens than `limit`. With a `scope`, it uses the token cache."""
        tokenizer, cached = self.controls.tokenizer_for(text), None
        if scope is not None and MIN_CACHED_CHARACTERS <= len(text) <= most_characters(limit):
            cached = self._token_cache.of_text(bytes([tokenizer is self._tokenizer]) + scope, text)
        try:
            ids = encode(tokenizer, text, limit, add_special_tokens, cached)
        except TextTooCostly as error:
            raise invalid(param, f"`{param}` has {error}; shorten it", "context_length_exceeded") from None
        if cached:
            self._token_cache.keep(cached)
        return ids

    def decode(self, ids: list[int], *, skip_special_tokens: bool = False) -> str:
        pieces = self.pieces if skip_special_tokens else self.all_pieces
        return Detokenizer(pieces, (), (), continues=False).feed(ids, True)

    def prompt(
        self,
        given: str | list[int],
        param: str,
        context_length: int,
        *,
        add_special_tokens: bool,
        scope: bytes | None = None,
    ) -> list[int]:
        ids = given
        if isinstance(ids, str):
            encoded = self.encode(
                ids, param, context_length, add_special_tokens=add_special_tokens, scope=scope
            )
            if encoded is None:
                raise too_long(param, f"`{param}` has more than {context_length} tokens", context_length)
            ids = encoded
        if not ids:
            raise invalid(param, f"`{param}` holds no tokens")
        if len(ids) > context_length:
            raise too_long(param, f"`{param}` has {len(ids)} tokens", context_length)
        self.require_known(ids, param)
        return ids

    def prompts(
        self,
        batch: list[str | list[int]],
        param: str,
        context_length: int,
        *,
        add_special_tokens: bool,
        scope: bytes | None = None,
    ) -> list[list[int]]:
        prompts, total = [], 0
        for index, given in enumerate(batch):
            where = f"{param}[{index}]" if len(batch) > 1 else param
            prompts.append(
                self.prompt(given, where, context_length, add_special_tokens=add_special_tokens, scope=scope)
            )
            if (total := total + len(prompts[-1])) > max(MAX_BATCH_TOKENS, context_length):
                message = f"`{param}` has more than {MAX_BATCH_TOKENS:,} tokens in all; split the batch"
                raise invalid(param, message, "too_many_values")
        return prompts

    def require_known(self, ids: Collection[int], param: str) -> None:
        if (token := first_unknown(ids, self.vocab_size)) is not None:
            limit = f"this model's ids run from 0 to {self.vocab_size - 1}"
            raise invalid(param, f"`{param}` holds the token id {str(token)[:40]}, and {limit}")


def as_batch(given: Prompts, param: str, n: int = 1) -> list[str | list[int]]:
    if isinstance(given, str):
        return [given]
    if are_ids(given):
        return [given]
    if any(isinstance(item, int) for item in given):
        raise invalid(param, f"`{param}` mixes token ids with whole prompts; put the ids in a list")
    if len(given) * n > MAX_CHOICES:
        fact = f"`{param}` is a batch of {len(given):,}" + (f" and `n` is {n}" if n > 1 else "")
        raise invalid(param, f"{fact}, but a request gets {MAX_CHOICES:,} answers at most", "too_many_values")
    return [item for item in given if not isinstance(item, int)]


def too_long(param: str, fact: str, context_length: int) -> ApiError:
    limit = f"this model's maximum context length is {context_length} tokens, for prompt and answer together"
    return invalid(param, f"{fact}, but {limit}", "context_length_exceeded")


def _sampling_defaults(config: dict[str, Any]) -> dict[str, Any]:
    """A value that no worker would take is left out, or it would fail every request."""
    defaults = {}
    for name, kind in _DEFAULTABLE.items():
        with suppress(KeyError, msgspec.ValidationError):
            defaults[name] = msgspec.convert(config[name], kind)
    return {**defaults, "temperature": 0} if config.get("do_sample") is False else defaults
