"""The hash of the weights, which is part of the fingerprint, covers every byte."""

import gc
import os
import random
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from baton_runtime.loader.tensor_files import TensorFiles
from baton_runtime.loader.weight_hash import WeightHash
from baton_runtime.options import ConfigurationError
from baton_runtime.parallel.groups import RankGroup
from tests.support.models.damage import edited
from tests.support.models.moe import write_moe
from tests.support.models.quantizers import write_quantized
from tests.support.runners.in_process import load_runner

TENSORS = {
    "matrix": torch.arange(1 << 16).view(256, 256).bfloat16(),
    "bytes": torch.arange(999).to(torch.float8_e4m3fn),
    "scalar": torch.tensor(0.5),
    "empty": torch.zeros(0, 4),
}


def hash_of(*files):
    return WeightHash(TensorFiles(list(files)), RankGroup()).result()


def saved(file, tensors):
    save_file(tensors, file)
    return file


def test_any_flipped_bit_changes_the_hash(tmp_path):
    rng, data = random.Random(0), saved(tmp_path / "whole", TENSORS).read_bytes()
    first = 8 + int.from_bytes(data[:8], "little")
    hashes = {hash_of(tmp_path / "whole")}
    for place in {first, len(data) - 1, *rng.sample(range(first, len(data)), 40)}:
        changed = bytearray(data)
        changed[place] ^= 1 << rng.randrange(8)
        (file := tmp_path / str(place)).write_bytes(changed)
        assert hash_of(file) not in hashes
        hashes.add(hash_of(file))


def test_names_and_shapes_count_and_the_division_into_files_does_not(tmp_path):
    whole = hash_of(saved(tmp_path / "whole", TENSORS))
    assert hash_of(*(saved(tmp_path / name, {name: tensor}) for name, tensor in TENSORS.items())) == whole
    torch.save(TENSORS, tmp_path / "pickle.bin")
    assert hash_of(tmp_path / "pickle.bin") == whole
    assert hash_of(saved(tmp_path / "flat", TENSORS | {"matrix": TENSORS["matrix"].flatten()})) != whole
    assert hash_of(saved(tmp_path / "named", {f"{name}s": each for name, each in TENSORS.items()})) != whole


def test_a_file_that_is_written_while_it_loads_is_refused(tmp_path):
    os.utime(file := saved(tmp_path / "whole", TENSORS), (0, 0))
    stored = TensorFiles([file])
    with file.open("r+b") as rewritten:
        rewritten.seek(-1, os.SEEK_END)
        rewritten.write(b"x")
    with pytest.raises(ConfigurationError, match="changed while it was loaded"):
        WeightHash(stored, RankGroup()).result()


def test_one_value_of_a_draft_model_changes_the_hash(tiny_model, tmp_path):
    other = edited(tiny_model, tmp_path / "other", "model.layers.1.mlp.up_proj.weight", (50, 9), 1)
    runners = [
        load_runner(tiny_model, speculative_algorithm="STANDALONE", speculative_draft_model_path=draft)
        for draft in (tiny_model, other)
    ]
    assert runners[0].weight_hash != runners[1].weight_hash


@pytest.mark.parametrize("options", [{}, {"quantization": "fp8"}])
def test_no_file_stays_mapped_once_it_is_loaded_and_hashed(tiny_model, tmp_path, request, options):
    model, draft = write_moe(tmp_path / "model", "granite-moe"), str(tmp_path / "draft")
    write_quantized(tiny_model, draft, "fp8-channel")
    drafting = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": draft}
    gc.disable()  # a worker freezes its garbage along with the rest
    request.addfinalizer(gc.enable)
    runner = load_runner(model, max_total_tokens=64, **drafting, **options)
    assert runner.weight_hash
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()
