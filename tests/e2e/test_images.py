"""Images through a real router and real workers."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.models.adapters import write_merged
from tests.support.models.checkpoints import ids_of
from tests.support.models.vision import ask, chats, data_url, file_of, noise, planned, reference_answer
from tests.support.models.vision_layouts import publish_qwen3_vl_moe, with_mtp
from tests.support.processes.deployment import MODEL_NAME, ForkedDeployment, wait_until
from tests.support.processes.fleet import Fleet

pytestmark = pytest.mark.slow

COUNT = 6


@pytest.fixture(scope="module")
def fleet(vision_model, tmp_path_factory):
    """Prefill has two stages and decode two ranks, and a chunk is less than an image."""
    model, options = vision_model("Qwen2_5_VL"), {"transfer_backend": "local", "chunked_prefill_size": 16}
    with Fleet(tmp_path_factory.mktemp("fleet"), model, **options) as fleet:
        fleet.add_worker("prefill", pp_size=2)
        fleet.add_worker("decode", tp_size=2)
        yield fleet.heal()


def post(fleet, path="/v1/chat/completions", **fields):
    body = {"model": MODEL_NAME, "temperature": 0, "ignore_eos": True} | fields
    return fleet.http.post(fleet.url + path, json=body)


def answer(fleet, chat, count=COUNT, **fields):
    reply = post(fleet, messages=chat, max_tokens=count, **fields)
    assert reply.status_code == 200, reply.text
    return [ids_of(choice["message"]["content"]) for choice in reply.json()["choices"]]


def test_even_a_short_prompt_with_an_image_is_computed_by_prefill(fleet):
    asked = [chat for chat in chats() if planned(fleet.model, chat).images]
    with ThreadPoolExecutor() as threads:
        answers = list(threads.map(lambda chat: answer(fleet, chat, n=2), asked))
    assert answers == [[reference_answer(fleet.model, chat, COUNT)[0]] * 2 for chat in asked]
    assert fleet.metric("baton_kv_transfers_total") >= len(asked)
    # No more than each choice's last token, and the page before it.
    assert fleet.total("prefill_tokens", "decode") <= len(asked) * (2 + 16)


@pytest.mark.parametrize("family", ["Qwen2VL", "Idefics3"])
def test_images_and_an_adapter_cross_a_handoff_from_two_ranks(vision_model, tmp_path, family):
    model, adapter, chat = vision_model(family), tmp_path / "adapter", chats()[0]
    merged = write_merged(tmp_path / "merged", adapter, model)
    expected = [reference_answer(each, chat, COUNT)[0] for each in (model, merged)]
    assert expected[0] != expected[1]
    options = {"transfer_backend": "local", "chunked_prefill_size": 16, "disaggregate": "always"}
    with ForkedDeployment(tmp_path, model, **options) as service:
        service.add_worker("prefill", f"--lora=tuned={adapter}", tp_size=2)
        service.add_worker("decode", f"--lora=tuned={adapter}")
        service.wait_ready()
        for name in (MODEL_NAME, "tuned") * 2:  # the second round is cached
            assert answer(service, chat, model=name) == [expected[name == "tuned"]]


@pytest.mark.parametrize(
    ("family", "publish", "both", "prefill", "decode"),
    [
        ("Qwen3VLMoe", publish_qwen3_vl_moe, {}, {"pp_size": 2}, {}),
        (
            "Qwen3VLMoe",
            publish_qwen3_vl_moe,
            {"speculative_algorithm": "NGRAM"},
            {"tp_size": 2, "attn_dp_size": 2, "ep_size": 2},
            {},
        ),
        ("Qwen3_5Moe", with_mtp, {"speculative_algorithm": "NEXTN"}, {"tp_size": 2}, {}),
        ("Gemma3", shutil.copytree, {}, {"pp_size": 2}, {}),
    ],
    ids=["stages", "dp-ranks", "state", "whole-images"],
)
def test_deepstack_states_and_drafts_cross_a_handoff(
    vision_model, tmp_path, family, publish, both, prefill, decode
):
    model, asked = vision_model(family), chats()[:2]
    expected = [[reference_answer(model, chat, 12)[0]] for chat in asked]
    options = {"transfer_backend": "local", "chunked_prefill_size": 19, "disaggregate": "always"} | both
    with ForkedDeployment(tmp_path, publish(model, tmp_path / "published"), **options) as service:
        service.add_worker("prefill", **prefill)
        service.add_worker("decode", **decode)
        service.wait_ready()
        for _ in range(2):  # the second round is cached
            with ThreadPoolExecutor() as threads:
                assert list(threads.map(lambda chat: answer(service, chat, 12), asked)) == expected
        assert service.total("kv_bytes_received", "decode")


def test_an_evicted_image_comes_back_from_the_host_and_not_for_another_of_its_size(vision_model, tmp_path):
    model, text = vision_model("Qwen2_5_VL"), " t7" * 60
    first, other = (ask(noise(200, 90, seed=seed), text) for seed in (0, 1))
    tokens = planned(model, first).prompt
    assert tokens == planned(model, other).prompt
    with Fleet(tmp_path, model, max_total_tokens=192, max_running_requests=2) as fleet:
        worker = fleet.add_worker("decode")
        fleet.wait_ready()
        for chat, loaded in (first, 0), (other, 0), (first, (len(tokens) - 1) // 16 * 16):
            assert answer(fleet, chat) == [reference_answer(model, chat, COUNT)[0]]
            fleet.settled()
            assert fleet.row(worker)["host_cache"]["loaded_tokens"] == loaded
            fleet.complete(fleet.new_prompt(180), 1)
            fleet.settled()


def test_responses_and_tokenize_take_images(fleet):
    image = noise(90, 90)
    chat = ask(image, " t6")
    content = [
        {"type": "input_image", "image_url": data_url(file_of(image))},
        {"type": "input_text", "text": " t6"},
    ]
    reply = post(fleet, "/v1/responses", input=[{"role": "user", "content": content}], max_output_tokens=4)
    text = reply.json()["output"][0]["content"][0]["text"]
    assert ids_of(text) == reference_answer(fleet.model, chat, 4)[0]
    assert post(fleet, "/tokenize", messages=chat).json()["tokens"] == planned(fleet.model, chat).prompt

    content[0]["image_url"] = data_url(file_of(image)[:200])
    broken = post(fleet, "/v1/responses", input=[{"role": "user", "content": content}])
    assert (broken.status_code, broken.json()["error"]["param"]) == (400, "input[0].content[0].image_url")


def test_an_answer_resumes_on_another_worker_with_its_image(fleet):
    """Last, because it leaves other workers."""
    (decode,), chat = fleet.decodes, ask("t9 ", noise(150, 100, seed=7), " t6")
    failpoint, resumes = fleet.failpoint(decode, "step", skip=8), fleet.metric("baton_resumes_total")
    with ThreadPoolExecutor() as threads:
        pending = threads.submit(answer, fleet, chat, 20)
        wait_until(lambda: failpoint.hit, "some tokens are out")
        fleet.add_worker("decode")
        fleet.prefills[0].kill()
        decode.kill()
        assert pending.result() == [reference_answer(fleet.model, chat, 20)[0]]
    assert fleet.metric("baton_resumes_total") > resumes
