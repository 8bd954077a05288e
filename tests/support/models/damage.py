"""Checkpoints with a few wrong values."""

import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

BAD_TOKEN = 500


def edited(model, folder, name, index, value):
    """A copy of the model in which `tensor[index] = value`."""
    file = Path(shutil.copytree(model, folder)) / "model.safetensors"
    tensors = load_file(Path(model) / file.name)
    tensors[name] = tensors[name].clone()
    tensors[name][index] = value
    save_file(tensors, file, {"format": "pt"})
    return str(folder)


def with_bad_token(model, folder, token=BAD_TOKEN):
    """The model gives NaN from that token on, and is sound otherwise."""
    return edited(model, folder, "model.embed_tokens.weight", token, torch.nan)
