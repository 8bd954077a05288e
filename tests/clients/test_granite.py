"""A model that decides for itself to call a tool, in its own format and with no grammar."""

import json

import openai
import pytest

from tests.clients.questions import GREEDY, WEATHER, asking
from tests.support.processes.deployment import Deployment

pytestmark = pytest.mark.slow

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {
    "name": "get_weather",
    "description": "Get the current weather in a city.",
    "parameters": PARAMETERS,
}


@pytest.mark.timeout(900)  # the first run downloads 2.5 GB
def test_granite_calls_a_tool_and_answers_from_its_result(tmp_path):
    options = {"dtype": "bfloat16", "disaggregate": "always", "transfer_backend": "local"}
    with Deployment(tmp_path, GRANITE, max_total_tokens=1024, **options) as service:
        service.add_worker("prefill")
        service.add_worker("decode")
        service.wait_ready(seconds=600)
        client = openai.OpenAI(base_url=f"{service.url}/v1", max_retries=0)
        asked = {"tools": [{"type": "function", "function": FUNCTION}], "max_tokens": 48, **GREEDY}

        first = client.chat.completions.create(messages=asking(WEATHER), **asked).choices[0]
        (call,) = first.message.tool_calls
        assert (first.finish_reason, first.message.content) == ("tool_calls", None)
        assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Paris"})

        result = {"role": "tool", "tool_call_id": call.id, "content": '{"temperature": 23, "sky": "sunny"}'}
        messages = [*asking(WEATHER), first.message, result]
        chunks = client.chat.completions.create(messages=messages, stream=True, **asked)
        assert "23" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        assert service.total("kv_bytes_received", "decode") > 0
