import openai
import pytest

from tests.clients.questions import CAPITAL, GREEDY, WEATHER, Capital, GetWeather, asking

pytestmark = pytest.mark.slow

TOOL = openai.pydantic_function_tool(GetWeather)
ONE_CALL = {"tools": [TOOL], "tool_choice": "required", "parallel_tool_calls": False}


def test_chat_and_responses_give_one_answer_whole_and_streamed(client):
    answer = client.chat.completions.create(messages=asking(CAPITAL), **GREEDY).choices[0]
    assert "Paris" in answer.message.content
    assert answer.finish_reason == "stop"
    with client.chat.completions.stream(messages=asking(CAPITAL), **GREEDY) as stream:
        assert "".join(e.delta for e in stream if e.type == "content.delta") == answer.message.content
    assert client.responses.create(input=CAPITAL, **GREEDY).output_text == answer.message.content
    with client.responses.stream(input=CAPITAL, **GREEDY) as stream:
        deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
        assert "".join(deltas) == stream.get_final_response().output_text == answer.message.content


def test_parse_returns_the_type(client):
    chat = client.chat.completions.parse(messages=asking(CAPITAL), response_format=Capital, **GREEDY)
    response = client.responses.parse(input=CAPITAL, text_format=Capital, **GREEDY)
    assert chat.choices[0].message.parsed == response.output_parsed == Capital(city="Paris")


def test_an_answer_that_is_cut_off_says_so(client):
    with pytest.raises(openai.LengthFinishReasonError):
        client.chat.completions.parse(
            messages=asking(CAPITAL), response_format=Capital, max_tokens=2, **GREEDY
        )
    response = client.responses.create(input=CAPITAL, max_output_tokens=2, **GREEDY)
    assert (response.status, response.usage.output_tokens) == ("incomplete", 2)


def test_a_streamed_call_is_parsed_and_goes_back_with_its_result(client):
    asked = {"messages": asking(WEATHER), "stream_options": {"include_usage": True}}
    with client.chat.completions.stream(**asked, **ONE_CALL, **GREEDY) as stream:
        first = stream.get_final_completion()
    (call,) = first.choices[0].message.tool_calls
    assert (first.choices[0].finish_reason, call.function.name) == ("tool_calls", "GetWeather")
    assert call.function.parsed_arguments == GetWeather(city="Paris")
    result = {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}
    messages = [*asking(WEATHER), first.choices[0].message, result]
    second = client.chat.completions.create(messages=messages, tools=[TOOL], max_tokens=1, **GREEDY)
    assert second.usage.prompt_tokens > first.usage.total_tokens


def test_a_streamed_call_of_a_response_is_parsed_and_goes_back_with_its_result(client):
    with client.responses.stream(input=WEATHER, **ONE_CALL, **GREEDY) as stream:
        first = stream.get_final_response()
    (call,) = first.output
    assert call.parsed_arguments == GetWeather(city="Paris")
    items = [
        *asking(WEATHER),
        call,
        {"type": "function_call_output", "call_id": call.call_id, "output": "Sunny"},
    ]
    second = client.responses.create(input=items, tools=first.tools, max_output_tokens=1, **GREEDY)
    assert second.usage.input_tokens > first.usage.total_tokens


@pytest.mark.anyio
async def test_the_async_client_streams_and_parses(smol):
    async with openai.AsyncOpenAI(base_url=f"{smol.url}/v1", max_retries=0) as client:
        chat = {"messages": asking(CAPITAL), "response_format": Capital, **GREEDY}
        assert (await client.chat.completions.parse(**chat)).choices[0].message.parsed.city == "Paris"
        async with client.chat.completions.stream(**chat) as stream:
            assert [e.parsed.city async for e in stream if e.type == "content.done"] == ["Paris"]
        async with client.responses.stream(input=CAPITAL, text_format=Capital, **GREEDY) as stream:
            assert (await stream.get_final_response()).output_parsed.city == "Paris"


def test_a_schema_that_would_overflow_a_stack_is_a_bad_request_and_harms_nobody(client):
    chain = {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(7000)} | {"7000": {}}
    form = {"type": "json_schema", "name": "chain", "schema": {"$ref": "#/$defs/0", "$defs": chain}}
    with pytest.raises(openai.BadRequestError) as caught:
        client.responses.create(input=CAPITAL, text={"format": form}, **GREEDY)
    assert caught.value.param == "text.format.schema"
    assert client.responses.parse(input=CAPITAL, text_format=Capital, **GREEDY).output_parsed.city == "Paris"
