"""The `/v1/completions` route. A choice's events are pieces of text, and its logprobs `TokenLogprob`s."""

from typing import Any

from msgspec import Raw

from baton_runtime.api.detokenize import Detokenizer
from baton_runtime.api.endpoint import RequestPlan, ServedModel
from baton_runtime.api.errors import invalid
from baton_runtime.api.model import ModelFrontend, as_batch
from baton_runtime.api.openai.choices import ChoiceDelta, RequestChoice
from baton_runtime.api.openai.chunks import ChunkedReply
from baton_runtime.api.openai.constraints import answer_format
from baton_runtime.api.openai.logprobs import LogprobFormatter, TokenLogprob, locate_prompt_tokens
from baton_runtime.api.openai.requests import CompletionRequest
from baton_runtime.api.openai.sampling import MAX_PROMPT_LOGPROBS, sampling_params
from baton_runtime.api.parsers import answer_grammar
from baton_runtime.protocol.messages import RequestOutput, SamplingParams


def plan_completion(request: CompletionRequest, served: ServedModel) -> RequestPlan:
    model, n = served.model, request.n or 1
    batch = as_batch(request.prompt, "prompt", n)
    special = request.add_special_tokens is not False
    prompts = model.prompts(
        batch, "prompt", max(served.context_lengths), add_special_tokens=special, scope=served.scope
    )
    if request.echo and n * sum(map(len, prompts)) * (1 + (request.logprobs or 0)) > MAX_PROMPT_LOGPROBS:
        message = f"`echo` would repeat more than {MAX_PROMPT_LOGPROBS:,} tokens and alternatives"
        raise invalid("echo", f"{message}; lower `logprobs` or `n`, or split the batch", "too_many_values")
    answer = answer_format(request)
    each = sampling_params(
        request,
        served,
        prompts,
        grammar=answer_grammar(answer) if answer else None,
        top_logprobs=request.logprobs,
        prompt_logprobs=request.logprobs if request.echo else None,
    )
    choices: list[RequestChoice] = []
    for given, prompt, siblings in zip(batch, prompts, each, strict=True):
        echo = (given if isinstance(given, str) else model.decode(given)) if request.echo else None
        for params in siblings:
            choices.append(CompletionChoice(len(choices), prompt, params, request, model, echo))
    formatter = LogprobFormatter(model.pieces, model.all_pieces)
    return RequestPlan(choices, CompletionReply(served.name, request, prompts, formatter))


class CompletionChoice(RequestChoice):
    def __init__(
        self,
        index: int,
        prompt: list[int],
        params: SamplingParams,
        request: CompletionRequest,
        model: ModelFrontend,
        echo: str | None,
    ) -> None:
        super().__init__(index, prompt, params, opens_prompt=index % (request.n or 1) == 0)
        self._model, self._echo, self._offset = model, echo, len(echo or "")
        self._returns_ids = request.return_token_ids
        self._prompt_top = request.prompt_logprobs if self.opens_prompt else None  # until they are given
        self._text = Detokenizer(
            model.all_pieces if request.skip_special_tokens is False else model.pieces,
            model.stop_strings(request),
            params.stop_token_ids,
            continues=True,
            min_tokens=params.min_tokens,
            keeps_stop=bool(request.include_stop_str_in_output),
        )
        if echo:
            self._text.at_start = False

    def read(self, output: RequestOutput) -> ChoiceDelta:
        delta = ChoiceDelta(self.index, [], None if self.params.top_logprobs is None else [])
        if self._echo is not None:
            self._add_prompt(self._echo, output, delta)
        if self._prompt_top is not None:
            formatter = LogprobFormatter(self._model.pieces, self._model.all_pieces)
            scores = output.prompt_logprobs or []
            delta.prompt_logprobs = formatter.for_prompt(self.prompt, scores, self._prompt_top)
            self._prompt_top = None
        text = self._text
        if delta.logprobs is None:
            if piece := text.feed(output.tokens, output.finish is not None):
                delta.events.append(piece)
        else:
            # Every token that `usage` counts has one, even the stop token: evaluations go by position.
            for token, score in zip(output.tokens, output.logprobs or [], strict=True):
                if not text.stopped:
                    delta.logprobs.append(
                        TokenLogprob(token, score, self._offset + text.characters, text.at_start)
                    )
                    delta.events.append(text.feed([token], False))
            if output.finish and not text.stopped:
                delta.events.append(text.feed([], True))
        if self._returns_ids:
            delta.token_ids = output.tokens[: text.tokens - self.tokens]
        self.tokens, delta.finish = text.tokens, "stop" if text.stopped else output.finish
        return delta

    def _add_prompt(self, text: str, output: RequestOutput, delta: ChoiceDelta) -> None:
        self._echo = None
        delta.events.append(text)
        if delta.logprobs is not None:
            logprobs = [one.with_top(self.params.top_logprobs or 0) for one in output.prompt_logprobs or []]
            delta.logprobs += locate_prompt_tokens(self.prompt, logprobs, text, self._model)


class CompletionReply(ChunkedReply):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def __init__(
        self, model: str, request: CompletionRequest, prompts: list[list[int]], formatter: LogprobFormatter
    ) -> None:
        super().__init__(model, request.include_usage)
        self._formatter, self._n = formatter, request.n or 1
        self._prompt_ids = prompts if request.return_token_ids else None
        self._prompt_logprobs: dict[int, Raw] = {}  # by prompt, from the choice that opens it
        # The choices whose first chunk, which describes the prompt, is still to come.
        describes = request.return_token_ids or request.prompt_logprobs is not None
        self._unopened = set(range(len(prompts) * self._n) if describes else ())

    def update(self, delta: ChoiceDelta) -> bytes:
        if delta.logprobs or delta.finish or delta.token_ids or delta.index in self._unopened:
            return self._event(delta.index, self._answer(delta), delta.finish)
        return self._text_event(delta.index, "".join(delta.events)) if delta.events else b""

    def _answer(self, answer: ChoiceDelta) -> dict[str, Any]:
        logprobs = None if answer.logprobs is None else self._formatter.for_completion(answer.logprobs)
        content: dict[str, Any] = {"text": "".join(answer.events), "logprobs": logprobs}
        if answer.token_ids is not None:
            content["token_ids"] = answer.token_ids
        if answer.index in self._unopened:
            self._unopened.remove(answer.index)
            content |= self._of_prompt(answer)
        return content

    def _of_prompt(self, first: ChoiceDelta) -> dict[str, Any]:
        """A prompt's other choices start only after the first delta of the one that opens it."""
        number, fields = first.index // self._n, dict[str, Any]()
        if first.prompt_logprobs:
            self._prompt_logprobs[number] = first.prompt_logprobs
        if number in self._prompt_logprobs:
            fields["prompt_logprobs"] = self._prompt_logprobs[number]
        if self._prompt_ids:
            fields["prompt_token_ids"] = self._prompt_ids[number]
        return fields

    def _text(self, text: str) -> dict[str, Any]:
        return {"text": text}
