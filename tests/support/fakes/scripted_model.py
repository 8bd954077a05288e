"""A stand-in for a capable model: a worker that reads its prompts as text, and says what a test decides."""

import asyncio
import json
from collections.abc import Callable
from functools import cache

from msgspec.structs import replace
from tokenizers import Tokenizer

from baton_runtime.api.model import ModelFrontend
from baton_runtime.protocol.worker_info import TokenizerFiles
from tests.support.api.vocabularies import smol_files
from tests.support.fakes.worker import EOS, Job, ScriptedWorker

VOCAB = 49152
# It reasons, and calls tools in Hermes's format. Like many real ones, it takes only one system message.
TEMPLATE = (
    "{% if tools %}<|im_start|>tools\n{% for t in tools %}{{ t.function | tojson }}\n{% endfor %}<|im_end|>\n"
    "{% endif %}{% for m in messages %}"
    "{{ raise_exception('a system message must come first') if m.role == 'system' and not loop.first }}"
    "<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls %}<tool_call>\n{{ c.function | tojson }}\n</tool_call>{% endfor %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)


@cache
def _tokenizer() -> Tokenizer:
    return Tokenizer.from_str(smol_files().tokenizer)


def _files() -> TokenizerFiles:
    return replace(smol_files(), chat_template=TEMPLATE)


@cache
def scripted_frontend() -> ModelFrontend:
    """The same model, for requests that are planned with no router."""
    return ModelFrontend(_files(), VOCAB)


def tokens_of(text: str) -> list[int]:
    return _tokenizer().encode(text).ids


def call(name: str, **arguments) -> str:
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def tool_results(prompt: str) -> list[str]:
    return [turn.partition("<|im_end|>")[0] for turn in prompt.split("<|im_start|>tool\n")[1:]]


def use_tool(name: str, **arguments) -> Callable[[str], str]:
    """Calls the tool if the prompt offers it, and then repeats its result."""

    def reply(prompt: str) -> str:
        thought = "" if prompt.endswith("</think>") else "<think>One step at a time.</think>"
        if results := tool_results(prompt):
            return f"{thought}The tool said: {results[-1]}"
        return thought + (call(name, **arguments) if f'{{"name": "{name}"' in prompt else "Hello.")

    return reply


class ScriptedModel(ScriptedWorker):
    """`reply` turns a prompt into its answer. That is sent token by token, also after a resume."""

    def __init__(self, reply: Callable[[str], str] = lambda prompt: "Hello.", **info) -> None:
        super().__init__(self._answer, _files(), **{"vocab_size": VOCAB, "context_length": 131072, **info})
        self.reply = reply
        self.prompts: list[str] = []

    async def _answer(self, job: Job) -> None:
        request = job.request
        self.prompts.append(_tokenizer().decode(request.prompt, skip_special_tokens=False))
        tokens = [*tokens_of(self.reply(self.prompts[-1])), EOS][: request.params.max_tokens]
        for token in tokens[len(request.output) : -1]:
            job.say([token])
            await asyncio.sleep(0)
        job.say(tokens[-1:], "stop" if tokens[-1:] == [EOS] else "length")
