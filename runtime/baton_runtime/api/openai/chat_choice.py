"""From the tokens of a chat's answer to its thinking, content and tool calls."""

from bisect import bisect_left
from itertools import accumulate

from baton_runtime.api.detokenize import Detokenizer, StopStrings
from baton_runtime.api.model import Model
from baton_runtime.api.openai.choices import Choice, Delta
from baton_runtime.api.openai.logprobs import ContentTokens, Scored, Speller
from baton_runtime.api.openai.requests import ChatRequest
from baton_runtime.api.parsers import Content, Event, Thinking, Turn
from baton_runtime.api.parsers.streaming import THINK_END
from baton_runtime.protocol.messages import RequestOutput, SamplingParams


class ChatChoice(Choice):
    """Its events are those of `formats`, and its logprobs the JSON objects of its content's tokens.

    Stop strings are looked for in the content alone, since the client has no say in the rest.
    """

    def __init__(
        self,
        index: int,
        prompt: list[int],
        params: SamplingParams,
        request: ChatRequest,
        model: Model,
        turn: Turn,
    ) -> None:
        super().__init__(index, prompt, params, opens_prompt=index == 0)
        spelled = request.skip_special_tokens is False
        self._pieces = model.all_pieces if spelled else model.pieces_with(turn.kept_tokens)
        self._speller = Speller(self._pieces, model.all_pieces)
        self._text = Detokenizer(
            self._pieces, (), params.stop_token_ids, continues=False, min_tokens=params.min_tokens
        )
        self._splitter = turn.splitter()
        self._stops = StopStrings(stops) if (stops := model.stop_strings(request)) else None
        self._scored = None if params.top_logprobs is None else ContentTokens()
        self._opening: list[int] | None = []  # the tokens, for as long as they may all be thinking
        self._thought = False

    def read(self, output: RequestOutput) -> Delta:
        before = self.tokens
        if self._stops or self._scored:
            delta = self._read_each_token(output)
        else:
            last = output.finish is not None
            delta = Delta(self.index, self._splitter.feed(self._text.feed(output.tokens, last), last))
        self.tokens = self._text.tokens
        if self._stops and self._stops.found:
            delta.finish = "stop"
        else:
            delta.finish = "tool_calls" if output.finish == "stop" and self._splitter.calls else output.finish
        if self._opening is not None:
            self._opening += output.tokens[: self.tokens - before]
            self._count_thinking(self._opening, delta)
        return delta

    def _read_each_token(self, output: RequestOutput) -> Delta:
        text, scored = self._text, self._scored
        events: list[Event] = []
        content: list[Scored] = []
        for place in range(len(output.tokens) + bool(output.finish)):
            token = output.tokens[place : place + 1]  # empty for the end
            start, opens_text = text.characters, text.at_start
            piece = text.feed(token, not token)
            new = self._before_stop(self._splitter.feed(piece, not token), not token)
            if token and self._stops and (more := text.pass_hidden(token[0], self._stops)):
                new.append(Content(more))
            events += new
            if scored:
                if token and output.scores and token[0] not in self.params.stop_token_ids:
                    scored.add(Scored(token[0], output.scores[place], start, opens_text), text.characters)
                content += scored.take(piece, new, not token)
            if self._stops and self._stops.found:
                break
        return Delta(self.index, events, self._speller.for_chat(content) if scored else None)

    def _before_stop(self, events: list[Event], last: bool) -> list[Event]:
        stops = self._stops
        if not stops or self._text.tokens <= self.params.min_tokens:
            return events
        kept: list[Event] = []
        for event in events:
            if text := stops.feed(event.text) if isinstance(event, Content) else stops.release():
                kept.append(Content(text))
            if stops.found:
                return kept
            if not isinstance(event, Content):
                kept.append(event)
        return [*kept, Content(stops.release())] if last and stops.held else kept

    def _count_thinking(self, tokens: list[int], delta: Delta) -> None:
        """Once it is over, and with its markers."""
        self._thought |= any(isinstance(event, Thinking) for event in delta.events)
        if delta.finish or not all(isinstance(event, Thinking) for event in delta.events):
            self._opening = None
            if self._thought:
                pieces, marker = [self._pieces[token] for token in tokens], THINK_END.encode()
                end = len(b"".join(b"".join(pieces).partition(marker)[:2]))
                self.thinking_tokens = bisect_left(list(accumulate(map(len, pieces))), end) + 1
