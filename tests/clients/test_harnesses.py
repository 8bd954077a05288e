"""A load generator and an evaluation harness. `make test-clients` installs them and puts them on the PATH."""

import json
import subprocess

import pytest

from tests.support.api.vocabularies import SMOL
from tests.support.processes.deployment import MODEL_NAME

pytestmark = [pytest.mark.clients, pytest.mark.timeout(900)]

QUESTIONS = [
    ("The capital of France is", ["Paris", "a small town near Rome", "Zürich"]),
    ("Water freezes at", ["0 °C", "one hundred degrees", "noon"]),
    ("def add(a, b):\n    return", ["a + b", "a - b", "None"]),
    ("In Japanese, Tokyo is written", ["東京", "with two characters", "🙂"]),
]


def run(folder, *command):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/completions", "/v1/responses"])
def test_guidellm_completes_a_run(smol, tmp_path, route):
    def answered():
        return smol.router.log.count(f'"route":"{route}","status":200,"outcome":"ok"')

    before = answered()
    run(
        tmp_path,
        *("guidellm", "run", "--disable-progress"),
        f"--backend=kind=openai_http,target={smol.url},request_format={route}",
        f"--tokenizer=kind=huggingface_auto,model={SMOL}",
        "--data=kind=synthetic_text,prompt_tokens=32,output_tokens=8",
        "--profile=kind=concurrent,streams=4",
        "--constraint=kind=max_requests,count=8",
        "--output=kind=json,path=report.json",
    )
    requests = json.loads((tmp_path / "report.json").read_text())["benchmarks"][0]["requests"]
    assert requests["errored"] == []
    assert {request["output_tokens"] for request in requests["successful"]} == {8}
    # On a busy machine guidellm can stop reading its own queue before the last result is in it.
    assert answered() == before + 8


def test_lm_eval_gets_the_log_likelihoods_of_its_own_backend(smol, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")  # or it reports each load of a data set
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    rows = [json.dumps({"text": text, "choices": choices}) for text, choices in QUESTIONS]
    (tmp_path / "questions.jsonl").write_text("\n".join(rows))
    task = {
        "task": "questions",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "questions.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "questions.yaml").write_text(json.dumps(task))

    def scores(backend, arguments):
        run(
            tmp_path,
            *("lm-eval", "run", "--tasks=questions", "--include_path=.", "--batch_size=4", "--device=cpu"),
            *(f"--model={backend}", f"--model_args={arguments}", "--log_samples", f"--output_path={backend}"),
        )
        (samples,) = (tmp_path / backend).rglob("samples_*.jsonl")
        pairs = [
            pair for line in samples.read_text().splitlines() for pair in json.loads(line)["filtered_resps"]
        ]
        return [float(value) for value, _ in pairs], [str(greedy) for _, greedy in pairs]

    served, served_greedy = scores(
        "local-completions",
        f"base_url={smol.url}/v1/completions,model={MODEL_NAME},tokenizer={SMOL},tokenizer_backend=huggingface",
    )
    own, own_greedy = scores("hf", f"pretrained={SMOL},dtype=float32")
    assert len(own) == 12
    assert served == pytest.approx(own, abs=1e-3)
    assert served_greedy == own_greedy
    assert set(own_greedy) == {"True", "False"}
