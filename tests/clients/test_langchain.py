from functools import reduce
from operator import add

import pytest
from langchain_openai import ChatOpenAI

from tests.clients.questions import CAPITAL, GREEDY, WEATHER, Capital, GetWeather

pytestmark = pytest.mark.slow


@pytest.fixture(params=["chat", "responses"])
def model(request, smol):
    responses = request.param == "responses"
    return ChatOpenAI(base_url=f"{smol.url}/v1", use_responses_api=responses, max_retries=0, **GREEDY)


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_with_structured_output(model, method):
    assert model.with_structured_output(Capital, method=method).invoke(CAPITAL) == Capital(city="Paris")


def test_bind_tools_streams_a_call(model):
    bound = model.bind_tools([GetWeather], tool_choice="any", parallel_tool_calls=False)
    (call,) = reduce(add, bound.stream(WEATHER)).tool_calls
    assert (call["name"], call["args"]) == ("GetWeather", {"city": "Paris"})
