"""What the `openai` client gets from the routes."""

import asyncio
import json
import threading

import openai
import pytest
from msgspec.structs import replace

from baton_runtime.api.bodies import MAX_BODY_BYTES
from baton_runtime.api.chat.templates import ChatTemplate
from baton_runtime.api.model import ModelFrontend
from baton_runtime.router.resources.thread_pool import SMALL_THREADS
from tests.support.fakes.worker import EOS, START, WORDS, ScriptedWorker, hold, word_files
from tests.support.processes.router import MODEL, events, until, words

pytestmark = [pytest.mark.anyio, pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")]


async def test_a_completion_takes_text_or_ids_and_reports_usage(service):
    async def cached(job):
        job.emit(100, replace(START, cached_tokens=1))

    await service.start(ScriptedWorker(cached))
    for prompt in ("t9 t10", [9, 10], ["t9 t10"], [[9, 10]]):
        answer = await service.client.completions.create(model=MODEL, prompt=prompt, max_tokens=3)
        assert (answer.choices[0].text, answer.choices[0].finish_reason) == ("t11 t12 t13", "length")
        usage = answer.usage
        assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (2, 3, 5)
        assert usage.prompt_tokens_details.cached_tokens == 1


async def test_a_streamed_chat_equals_the_whole_one(service):
    await service.start(ScriptedWorker())
    content = [{"type": "text", "text": "t9"}, {"type": "text", "text": "t10"}]
    request = {
        "model": MODEL,
        "messages": [{"role": "user", "content": content}],
        "max_completion_tokens": 20,
    }
    whole = await service.client.chat.completions.create(**request)
    stream = await service.client.chat.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    )
    *chunks, last = [chunk async for chunk in stream]
    assert whole.choices[0].message.content == words(11, 20)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == words(11, 20)
    assert chunks[0].choices[0].delta.role == "assistant"
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert (last.choices, last.usage) == ([], whole.usage)
    assert len({chunk.id for chunk in [*chunks, last]}) == 1


async def test_each_token_is_streamed_before_the_next_exists(service):
    await service.start(worker := ScriptedWorker(hold))
    opening = asyncio.create_task(service.client.completions.create(model=MODEL, prompt=[10], stream=True))
    (job,) = await until(lambda: worker.jobs)
    job.emit()
    async with await opening as stream:
        for expected in ("t11", " t12", " t13"):
            assert (await anext(stream)).choices[0].text == expected
            job.emit()


async def test_the_end_token_counts_but_is_not_text_unless_it_is_ignored(service):
    await service.start(ScriptedWorker())
    answer = (await service.post(prompt=[WORDS - 1])).json()
    assert (answer["choices"][0]["text"], answer["choices"][0]["finish_reason"]) == (words(0, EOS), "stop")
    assert answer["usage"]["completion_tokens"] == EOS + 1
    assert await service.text(prompt=[WORDS - 1], ignore_eos=True) == words(0, 8)
    assert await service.text(prompt=[WORDS - 1], ignore_eos=True, stop_token_ids=[5]) == words(0, 5)


async def test_a_stop_string_across_tokens_ends_the_answer_and_the_work(service):
    async def burst(job):
        job.emit(50)

    await service.start(worker := ScriptedWorker(burst))
    request = {"stop": ["never", "3 t14"], "max_tokens": 100}
    whole = (await service.post(**request)).json()
    *chunks, last = events(
        (await service.post(**request, stream=True, stream_options={"include_usage": True})).text
    )
    assert whole["choices"][0]["text"] == "".join(c["choices"][0]["text"] for c in chunks) == "t11 t12 t1"
    assert whole["choices"][0]["finish_reason"] == chunks[-1]["choices"][0]["finish_reason"] == "stop"
    assert whole["usage"]["completion_tokens"] == last["usage"]["completion_tokens"] == 4
    await until(lambda: all(job.aborted for job in worker.jobs))


async def test_ids_beyond_the_tokenizer_are_accepted_and_add_no_text(service):
    async def padding(job):
        job.say([5, WORDS + 3, 6], "length")

    await service.start(ScriptedWorker(padding))
    assert await service.text(prompt=[WORDS + 1], max_tokens=3) == "t5 t6"


async def test_many_streams_each_get_their_own_tokens(service):
    await service.start(ScriptedWorker(), ScriptedWorker())
    replies = await asyncio.gather(
        *(service.post(prompt=[10 + n], max_tokens=40, stream=True) for n in range(60))
    )
    for n, reply in enumerate(replies):
        assert "".join(event["choices"][0]["text"] for event in events(reply.text)) == words(11 + n, 40)


async def test_sampling_parameters_reach_the_worker_over_the_models_defaults(service):
    defaults = json.dumps({"temperature": 0.6, "top_p": 0.9, "top_k": 20})
    await service.start(worker := ScriptedWorker(files=word_files(generation_config=defaults)))
    await service.text(temperature=None, top_p=0.5, seed=-1, unheard_of=True)
    await service.text(temperature=0, top_k=-1)
    await service.text()
    first, second, third = (job.request.params for job in worker.jobs)
    assert (first.temperature, first.top_p, first.top_k, first.seed) == (0.6, 0.5, 20, 2**63 - 1)
    assert (second.temperature, second.top_p, second.top_k) == (0, 0.9, 0)
    assert second.seed != third.seed


async def test_every_error_has_openais_shape(service):
    await service.start(worker := ScriptedWorker())

    async def endless():
        for _ in range(17):
            yield b" " * (1 << 20)

    http = service.http
    for reply, status, code in [
        (await http.get("/v2/nothing"), 404, "not_found"),
        (await http.get("/v1/completions"), 405, "method_not_allowed"),
        (await http.post("/v1/completions", content=b"{"), 400, "invalid_json"),
        (await http.post("/v1/completions", content=b" " * (MAX_BODY_BYTES + 1)), 413, "body_too_large"),
        (await http.post("/v1/completions", content=endless()), 413, "body_too_large"),
        (await service.post(model="another"), 404, "model_not_found"),
        (await service.post(best_of=2, stream=True), 400, "unsupported_parameter"),
        (await service.post(prompt=[10**6], stream=True), 400, "invalid_value"),
        (await service.post(max_tokens=4096), 400, "context_length_exceeded"),
    ]:
        error = reply.json()["error"]
        assert (reply.status_code, error["code"]) == (status, code)
        assert error.keys() == {"message", "type", "param", "code"}
    assert worker.jobs == []


async def test_a_failure_is_a_status_before_the_first_token_and_an_event_after_it(service):
    async def refuse(job):
        if job.request.prompt == [20]:
            job.emit()
        job.fail("invalid", "not on this worker")

    await service.start(ScriptedWorker(refuse))
    with pytest.raises(openai.BadRequestError, match="not on this worker"):
        await service.client.completions.create(model=MODEL, prompt=[10], stream=True)
    stream = await service.client.completions.create(model=MODEL, prompt=[20], stream=True)
    assert (await anext(stream)).choices[0].text == "t21"
    with pytest.raises(openai.APIError, match="not on this worker"):
        await anext(stream)


async def test_others_are_answered_while_a_long_prompt_is_tokenized(service, monkeypatch):
    began, proceed, tokenize = threading.Event(), threading.Event(), ModelFrontend.prompt

    def held_up(model, given, *arguments, **options):
        if len(given) > 1000:
            began.set()
            assert proceed.wait(20)
        return tokenize(model, given, *arguments, **options)

    monkeypatch.setattr(ModelFrontend, "prompt", held_up)
    await service.start(ScriptedWorker())
    long = service.post(prompt="t10 " * 3000)
    await until(began.is_set)
    assert await service.text() == words(11, 8)
    proceed.set()
    assert (await long).json()["usage"]["prompt_tokens"] == 3000


async def test_a_slow_template_is_rendered_off_the_event_loop_even_for_a_short_chat(service, monkeypatch):
    threads, render = [], ChatTemplate.render

    def watched(*arguments, **options):
        threads.append(threading.current_thread())
        return render(*arguments, **options)

    slow = "{% for _ in range(5000) %}{{ ''.strip() }}{% endfor %}t10"
    await service.start(worker := ScriptedWorker(files=word_files(chat_template=slow)))
    await service.sees(worker, ready=True)
    monkeypatch.setattr(ChatTemplate, "render", watched)
    messages = [{"role": "user", "content": "t1"}]
    await service.client.chat.completions.create(model=MODEL, messages=messages, max_tokens=1)
    assert threads and threading.current_thread() not in threads


async def test_the_model_is_listed_even_with_no_worker(service):
    await service.start()
    assert [model.id async for model in service.client.models.list()] == [MODEL]


async def test_a_model_whose_name_has_slashes_is_found_by_it(service, monkeypatch):
    monkeypatch.setattr("tests.support.processes.router.MODEL", "/models/org/chat")
    await service.start(ScriptedWorker())
    assert (await service.client.models.retrieve("/models/org/chat")).max_model_len == 4096
    assert (await service.http.get("/v1/models//models/org/chat")).json()["id"] == "/models/org/chat"
    with pytest.raises(openai.NotFoundError, match="org/other"):
        await service.client.models.retrieve("org/other")
    assert await service.metric("baton_requests_total", route="/v1/models/{model}") == 3


async def test_tokenize_gives_what_a_worker_gets_and_detokenize_undoes_it(service):
    template = "t1 {% for m in messages %}{{ m.content }} {% endfor %}{{ 't3' if add_generation_prompt }}"
    await service.start(worker := ScriptedWorker(files=word_files(chat_template=template)))

    async def post(path, **fields):
        return (await service.http.post(path, json=fields)).json()

    chat = {"messages": [{"role": "user", "content": "t9 t10"}]}
    assert await post("/tokenize", **chat) == {"tokens": [1, 9, 10, 3], "count": 4, "max_model_len": 4096}
    assert (await post("/tokenize", **chat, add_generation_prompt=False))["tokens"] == [1, 9, 10]
    assert (await post("/tokenize", prompt=""))["count"] == 0
    assert (await post("/tokenize", prompt="t1 " * 5000))["count"] == 5000
    assert await post("/detokenize", tokens=[9, 10]) == {"prompt": "t9 t10"}
    assert (await post("/detokenize", tokens=[9, -1]))["error"]["param"] == "tokens"
    assert (await post("/tokenize", **chat, prompt="t1"))["error"]["param"] == "prompt"
    assert worker.jobs == []

    chat["tools"] = [{"type": "function", "function": {"name": "look"}}]
    await post("/v1/chat/completions", **chat, max_tokens=1)
    assert (await post("/tokenize", **chat))["tokens"] == worker.jobs[0].request.prompt != [1, 9, 10, 3]


async def test_requests_with_no_grammar_are_answered_while_grammars_take_all_their_threads(
    service, monkeypatch
):
    stuck, proceed = [], threading.Event()

    def held_up(answer):
        stuck.append(answer)
        assert proceed.wait(20)
        return "start: /a/"

    monkeypatch.setattr("baton_runtime.api.openai.completions.answer_grammar", held_up)
    await service.start(ScriptedWorker())
    slow = [service.post(regex="a") for _ in range(8)]
    await until(lambda: len(stuck) == SMALL_THREADS)
    assert await service.text(prompt="t10 " * 3000) == words(11, 8)
    proceed.set()
    assert [(await reply).status_code for reply in slow] == [200] * 8
