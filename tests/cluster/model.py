"""The model that the cluster serves. Run as a module, this fetches it."""

from pathlib import Path

from huggingface_hub import snapshot_download

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def model_folder() -> Path:
    return Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"], ignore_patterns=["*/*"]))


if __name__ == "__main__":
    model_folder()
