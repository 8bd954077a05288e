"""The models that the cluster serves. Run as a module, this fetches the real one."""

import json
import random
import shutil
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import snapshot_download

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

TOKENS = 32
# Long enough to go to a prefill worker.
PROMPTS = [
    " ".join(f"t{word}" for word in random.Random(seed).sample(range(3, 500), 160)) for seed in range(8)
]


@dataclass(frozen=True)
class TinyModels:
    folder: Path
    answers: dict[str, dict[str, list[str]]]  # transformers' greedy words, by model and prompt


def write_tiny_models(folder: Path) -> TinyModels:
    """`one` and `two` differ in weights and tokenizer. Those in `adapters` are for `one`.

    Baton cannot run `alien`, and `damaged` has a NaN.
    """
    from safetensors.torch import load_file, save_file
    from tokenizers import Tokenizer

    from tests.support.models.adapters import EVERYWHERE, write_adapter
    from tests.support.models.checkpoints import VOCAB, greedy, write_checkpoint

    answers = {}
    for seed, name in enumerate(("one", "two")):
        model = write_checkpoint(folder / name, seed=seed)
        file = folder / name / "tokenizer.json"
        document = json.loads(file.read_text())
        document["model"]["vocab"] = {f"t{word}": (word + seed) % VOCAB for word in range(VOCAB)}
        file.write_text(json.dumps(document))
        words = Tokenizer.from_file(str(file))
        answers[name] = {p: words.decode(greedy(model, words.encode(p).ids, TOKENS)).split() for p in PROMPTS}
    for seed, version in enumerate(("v1", "v2")):
        write_adapter(folder / "adapters" / version, str(folder / "one"), seed, **EVERYWHERE)
    weights = shutil.copytree(folder / "one", folder / "damaged") / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(weights).items()}
    tensors["model.norm.weight"][0] = float("nan")
    save_file(tensors, weights)
    (folder / "alien").mkdir()
    (folder / "alien/config.json").write_text('{"architectures": ["AlienForCausalLM"]}')
    return TinyModels(folder, answers)


def model_folder() -> Path:
    return Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"], ignore_patterns=["*/*"]))


if __name__ == "__main__":
    model_folder()
