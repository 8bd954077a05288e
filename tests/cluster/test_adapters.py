"""An adapter from a volume, beside its base model, through both pools."""

import openai
import pytest
import torch

from tests.cluster.driver import Cluster, inference_service
from tests.cluster.model import PROMPTS, TinyModels
from tests.support.models.adapters import with_adapter
from tests.support.models.checkpoints import ids_of

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(600)]


def test_a_client_chooses_an_adapter_by_its_name(
    cluster: Cluster, model_claim: str, tiny_models: TinyModels
) -> None:
    cluster.apply(
        inference_service(
            "adapted",
            model="pvc://models/tiny/one",
            servedModelName="base",
            adapters=[{"name": "sql", "source": "pvc://models/tiny/adapter"}],
            engine={"disaggregate": "always", "maxTotalTokens": 4096},
            router={"replicas": 1},
        )
    )
    cluster.kubectl("wait", "--for=condition=Ready", "baton/adapted", "--timeout=4m")
    with cluster.reach("adapted") as url, openai.OpenAI(base_url=f"{url}/v1", api_key="none") as client:
        assert [model.id for model in client.models.list()] == ["base", "sql"]
        asking = {"prompt": PROMPTS[0], "max_tokens": 8, "temperature": 0, "extra_body": {"ignore_eos": True}}
        base, adapted = (client.completions.create(model=name, **asking) for name in ("base", "sql"))

    assert base.choices[0].text.split() == tiny_models.answers["one"][PROMPTS[0]][:8]
    prompt, output = ids_of(PROMPTS[0]), ids_of(adapted.choices[0].text)
    peft = with_adapter(str(tiny_models.folder / "one"), str(tiny_models.folder / "adapter"))
    logits = peft(torch.tensor([prompt + output[:-1]])).logits[0, -8:]
    assert output == logits.argmax(-1).tolist() != ids_of(base.choices[0].text)
