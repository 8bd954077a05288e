"""What a router needs of a checkpoint: its tokenizer, chat template and sampling defaults."""

import json
import random
from collections.abc import Collection
from contextlib import suppress
from typing import Annotated, Any

import msgspec
from msgspec import Meta
from tokenizers import Tokenizer

from baton_runtime.api.detokenize import Pieces
from baton_runtime.api.errors import ApiError, invalid
from baton_runtime.api.requests import ChatRequest, CompletionRequest, GenerationRequest
from baton_runtime.api.templates import ChatTemplate
from baton_runtime.protocol import SamplingParams, TokenizerFiles

COMPLETION_MAX_TOKENS = 16  # OpenAI's default for /v1/completions

_DEFAULTABLE: dict[str, Any] = {
    "temperature": Annotated[float, Meta(ge=0, le=100)],
    "top_p": Annotated[float, Meta(ge=0, le=1)],
    "top_k": int,
    "max_new_tokens": Annotated[int, Meta(ge=1)],
}


class Model:
    def __init__(self, files: TokenizerFiles, vocab_size: int) -> None:
        self._tokenizer = Tokenizer.from_str(files.tokenizer)
        # Some checkpoints were saved with the settings of their training run.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self.pieces = Pieces(self._tokenizer)
        config = json.loads(files.tokenizer_config)
        self._template = ChatTemplate(files.chat_template, config)
        self._defaults = _sampling_defaults(json.loads(files.generation_config))
        # A chat fine-tune may name its end of turn only here, and keep the base model's id in its config.
        word = config.get("eos_token")
        own = self._tokenizer.token_to_id((word.get("content") if isinstance(word, dict) else word) or "")
        self._eos = tuple(sorted({*files.eos_token_ids, *([] if own is None else [own])}))
        self._vocab_size = vocab_size

    def prompt(self, request: ChatRequest | CompletionRequest, context_length: int) -> list[int]:
        """Safe to call from a thread, where tokenizing does not hold the interpreter."""
        if isinstance(request, ChatRequest):
            param = "messages"
            text = self._template.render(request.conversation(), request.chat_template_kwargs or {})
            ids = self._encode(text, param, context_length, add_special_tokens=False)
        else:
            param = "prompt"
            given = request.single_prompt()
            if isinstance(given, str):
                ids = self._encode(given, param, context_length, add_special_tokens=True)
            else:
                ids = given
        if not ids:
            raise invalid(param, f"`{param}` holds no tokens")
        if len(ids) >= context_length:
            raise _too_long(param, f"the prompt has {len(ids)} tokens", context_length)
        self._require_known(ids, param)
        return ids

    def sampling(
        self, request: GenerationRequest, prompt_tokens: int, context_lengths: Collection[int]
    ) -> SamplingParams:
        """`context_lengths` are those of the workers, which differ while a change of it rolls out."""
        param = "max_completion_tokens" if request.max_completion_tokens else "max_tokens"
        max_tokens = request.max_completion_tokens or request.max_tokens
        if max_tokens is None:
            room = min(length for length in context_lengths if length > prompt_tokens) - prompt_tokens
            usual = COMPLETION_MAX_TOKENS if isinstance(request, CompletionRequest) else room
            max_tokens = min(self._defaults.get("max_new_tokens", usual), room)
        elif prompt_tokens + max_tokens > max(context_lengths):
            fact = f"the prompt has {prompt_tokens} tokens and `{param}` is {max_tokens}"
            raise _too_long(param, fact, max(context_lengths))

        def setting(name: str, otherwise: float) -> float:
            given: float | None = getattr(request, name)
            return self._defaults.get(name, otherwise) if given is None else given

        stop_tokens = request.stop_token_ids or []
        self._require_known(stop_tokens, "stop_token_ids")
        top_k = setting("top_k", 0)
        return SamplingParams(
            max_tokens=max_tokens,
            temperature=float(setting("temperature", 1)),
            top_k=int(top_k) if 0 < top_k < self._vocab_size else 0,
            top_p=float(setting("top_p", 1)),
            seed=random.getrandbits(63) if request.seed is None else request.seed % 2**63,
            stop_token_ids=(*stop_tokens, *(() if request.ignore_eos else self._eos)),
        )

    def _encode(self, text: str, param: str, context_length: int, *, add_special_tokens: bool) -> list[int]:
        """Tries ever longer beginnings, so that the cost of a text is bounded by the context's length."""
        size = 8 * context_length
        while True:
            # Unlike `encode`, the batch form releases the interpreter.
            (encoding,) = self._tokenizer.encode_batch_fast(
                [text[:size]], add_special_tokens=add_special_tokens
            )
            if size >= len(text):
                ids: list[int] = encoding.ids
                return ids
            if len(encoding) > context_length + 64:  # the cut can break one word into several tokens
                raise _too_long(param, f"the prompt has more than {context_length} tokens", context_length)
            size *= 4

    def _require_known(self, ids: list[int], param: str) -> None:
        for token in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= token < self._vocab_size:
                limit = f"this model's ids run from 0 to {self._vocab_size - 1}"
                raise invalid(param, f"`{param}` holds the token id {token}, and {limit}")


def _too_long(param: str, fact: str, context_length: int) -> ApiError:
    limit = f"this model's maximum context length is {context_length} tokens, for prompt and answer together"
    return invalid(param, f"{fact}, but {limit}", "context_length_exceeded")


def _sampling_defaults(config: dict[str, Any]) -> dict[str, Any]:
    """A value that no worker would take is left out, or it would fail every request."""
    defaults = {}
    for name, kind in _DEFAULTABLE.items():
        with suppress(KeyError, msgspec.ValidationError):
            defaults[name] = msgspec.convert(config[name], kind)
    return {**defaults, "temperature": 0} if config.get("do_sample") is False else defaults
