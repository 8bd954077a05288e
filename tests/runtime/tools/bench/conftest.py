"""A scripted server, and `baton bench` run against it."""

import json
import shlex

import pytest

from baton_runtime.options import API_KEY_ENV
from baton_runtime.tools.bench.cli import main
from tests.support.fakes.openai_server import Server


@pytest.fixture(autouse=True)
def no_key(monkeypatch):
    monkeypatch.delenv(API_KEY_ENV, raising=False)


@pytest.fixture
def server():
    server = Server()
    yield server
    server.close()


@pytest.fixture
def command(capsys):
    """Runs `baton bench`, checks its exit status, and gives what it printed."""

    def run(line, status=0):
        try:
            code = main(shlex.split(line))
        except SystemExit as stop:
            code = stop.code
        printed = capsys.readouterr()
        assert code == status, printed
        return printed

    return run


@pytest.fixture
def bench(command):
    return lambda line, status=0: json.loads(command(f"{line} --json", status).out)
