"""What the clients ask. The types leave a small model few ways to ramble."""

from typing import Literal

from pydantic import BaseModel

from tests.support.processes.deployment import MODEL_NAME

GREEDY = {"model": MODEL_NAME, "temperature": 0}
CAPITAL = "What is the capital of France?"
WEATHER = "What is the weather in Paris?"


class Capital(BaseModel):
    city: Literal["Berlin", "Paris", "Rome"]


class GetWeather(BaseModel):
    """Get the current weather in a city."""

    city: Literal["Berlin", "Paris", "Rome"]


def asking(question):
    return [{"role": "user", "content": question}]
