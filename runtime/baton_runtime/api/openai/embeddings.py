"""The `/v1/embeddings` route, for decoder models that pool their last token."""

import base64
from typing import Annotated, ClassVar, Literal

import numpy as np
from msgspec import Meta, Raw
from msgspec.json import encode

from baton_runtime.api.endpoint import ApiReply, RequestPlan, ServedModel, TokenUsage
from baton_runtime.api.errors import ApiError, invalid
from baton_runtime.api.model import as_batch
from baton_runtime.api.openai.choices import ChoiceDelta, RequestChoice
from baton_runtime.api.openai.requests import Prompts, WorkerRequest, is_batch, starts_with_id
from baton_runtime.api.openai.unsupported import EMBEDDINGS, UnsupportedFields
from baton_runtime.protocol.messages import RequestOutput, SamplingParams


class EmbeddingRequest(WorkerRequest, kw_only=True):
    unsupported: ClassVar[UnsupportedFields] = EMBEDDINGS

    input: Prompts
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[int, Meta(ge=1)] | None = None
    add_special_tokens: bool | None = None

    @property
    def is_costly(self) -> bool:
        return is_batch(self.input)

    @property
    def has_text(self) -> bool:
        return not starts_with_id(self.input)


def plan_embeddings(request: EmbeddingRequest, served: ServedModel) -> RequestPlan:
    model = served.model
    if model.pooling != "lasttoken":
        fact = f"this model's embeddings need the pooling {model.pooling!r}"
        raise invalid("model", f"{fact}; use a model whose pooling is 'lasttoken'", "unsupported_pooling")
    batch = as_batch(request.input, "input")
    if "" in batch:  # or a tokenizer's start token would stand in for it
        where = f"input[{batch.index('')}]" if len(batch) > 1 else "input"
        raise invalid(where, f"`{where}` is an empty text")
    special = request.add_special_tokens is not False
    prompts = model.prompts(
        batch, "input", max(served.context_lengths), add_special_tokens=special, scope=served.scope
    )
    choices: list[RequestChoice] = [
        _EmbeddingChoice(index, ids, request) for index, ids in enumerate(prompts)
    ]
    return RequestPlan(choices, _EmbeddingReply(served.name, request.encoding_format == "base64"))


class _EmbeddingChoice(RequestChoice):
    """Its one event is the vector."""

    def __init__(self, index: int, prompt: list[int], request: EmbeddingRequest) -> None:
        params = SamplingParams(0, embed=True, cache_salt=request.salt_digest)
        super().__init__(index, prompt, params, opens_prompt=True)
        self._dimensions = request.dimensions

    def read(self, output: RequestOutput) -> ChoiceDelta:
        vector = np.frombuffer(output.embedding or b"", "<f4").astype(np.float64)
        if not len(vector) or not np.isfinite(vector).all():
            raise ApiError(502, "bad_embedding", f"a worker gave no finite embedding for input {self.index}")
        if (self._dimensions or 0) > len(vector):
            raise invalid("dimensions", f"`dimensions` is more than the {len(vector)} that this model has")
        vector = vector[: self._dimensions]
        return ChoiceDelta(
            self.index, [(vector / (np.linalg.norm(vector) or 1)).astype("<f4")], finish="stop"
        )


class _EmbeddingReply(ApiReply):
    def __init__(self, model: str, in_base64: bool) -> None:
        self._model, self._in_base64 = model, in_base64

    def whole(self, answers: list[ChoiceDelta], usage: TokenUsage) -> bytes:
        data = []
        for answer in answers:
            (vector,) = answer.events
            values = base64.b64encode(vector.tobytes()).decode() if self._in_base64 else vector.tolist()
            # One at a time, since the encoder holds the interpreter.
            data.append(Raw(encode({"object": "embedding", "index": answer.index, "embedding": values})))
        counts = {"prompt_tokens": usage.prompt_tokens, "total_tokens": usage.prompt_tokens}
        return encode({"object": "list", "data": data, "model": self._model, "usage": counts})
