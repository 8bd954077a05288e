"""The command line of `baton tune`."""

import argparse
import sys
from functools import cache

import torch
from msgspec.structs import asdict

from baton_runtime.checkpoint.files import Checkpoint
from baton_runtime.kernels.tuning_tables import (
    FOLDER_ENV,
    VERSION,
    TuningRow,
    TuningTable,
    read_table,
    table_path,
    write_table,
)
from baton_runtime.layers.config import ModelConfig
from baton_runtime.layers.moe.layer import MoESpec
from baton_runtime.model_runner.build import choose_dtype
from baton_runtime.model_runner.devices import choose_device
from baton_runtime.model_runner.memory import explaining_out_of_memory
from baton_runtime.models.parallel_sizes import check_layout
from baton_runtime.models.registry import read_config
from baton_runtime.options import ConfigurationError
from baton_runtime.tools.tuning.search import TileSearch
from baton_runtime.topology import Topology

TOKENS = [1 << power for power in range(15)]


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "baton tune",
        description="Measure the fastest tiles for a model's experts on this GPU, which should be idle.",
        epilog=f"The table goes to ${FOLDER_ENV}, or else to baton/tuning in $XDG_CACHE_HOME or ~/.cache.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "model", metavar="MODEL", help="a Hugging Face id or a folder; its weights are not read"
    )
    parser.add_argument("--model-revision", help="a branch, tag or commit of the Hugging Face model")
    parser.add_argument(
        "--dtype",
        choices=["auto", "bfloat16", "float16", "float32"],
        default="auto",
        help="as for the workers",
    )
    for flag in ("--tp-size", "--ep-size"):
        parser.add_argument(
            flag, type=int, default=1, metavar="N", help="as for the workers, if they slice their experts"
        )
    parser.add_argument("--device", default="cuda", help="cuda or cuda:N")
    parser.add_argument(
        "--tokens", type=int, nargs="+", choices=TOKENS, default=TOKENS, metavar="N",
        help=f"sizes of steps, as powers of two (default: all to {TOKENS[-1]}); other rows are kept",
    )  # fmt: skip
    return parser


def main(arguments: list[str] | None = None) -> int:
    flags = build_parser().parse_args(arguments)
    try:
        config = read_config(Checkpoint(flags.model, flags.model_revision).config, None)
        topology = _topology(config, flags.tp_size, flags.ep_size)
        if not config.moe:
            raise ConfigurationError(f"model {flags.model!r} has no experts, so there is nothing to tune")
        if not torch.cuda.is_available() or (device := choose_device(flags.device)).type != "cuda":
            raise ConfigurationError("tuning needs a GPU: only the GPU's kernels have tiles")
        dtype, card = choose_dtype(flags.dtype, config, True), torch.cuda.get_device_name(device)
        with explaining_out_of_memory(device):
            tune(config, config.moe.sliced(topology), device, dtype, card, sorted(set(flags.tokens)))
    except (ConfigurationError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _topology(config: ModelConfig, tp: int, ep: int) -> Topology:
    if min(tp, ep) < 1 or tp % ep:
        raise ConfigurationError(f"--ep-size {ep} must be positive, and divide a positive --tp-size {tp}")
    topology = Topology(tp_size=tp, dp_size=tp, ep_size=ep)  # attention DP makes no difference to the experts
    check_layout(config, topology)
    return topology


def tune(
    config: ModelConfig,
    moe: MoESpec,
    device: torch.device,
    dtype: torch.dtype,
    card: str,
    sizes: list[int],
) -> None:
    """The table is written after each size, so an interrupted run keeps what it has measured."""
    import triton

    from baton_runtime.kernels.launching import shared_bytes
    from baton_runtime.tools.tuning.timing import LayerTimer

    shape, name = moe.expert_shape(config.hidden_size), str(dtype).removeprefix("torch.")
    if not (earlier := read_table(card, name, shape)) and (path := table_path(card, name, shape)).exists():
        raise ConfigurationError(f"{path} cannot be read, and would be lost; move it away first")
    rows, best = {row.tokens: row for row in earlier.rows} if earlier else {}, None
    search, timer = (
        TileSearch(shape, dtype.itemsize, shared_bytes(device)),
        LayerTimer(config, moe, device, dtype),
    )
    print(f"{'tokens':>6} {'default':>10} {'tuned':>10}  microseconds a layer, in {name} on {card}")
    for tokens in sizes:
        measure = cache(timer.measure(tokens, default := search.default(tokens)))
        best, time = search.best(tokens, measure, best)
        rows[tokens] = TuningRow(**asdict(best), tokens=tokens, microseconds=round(time, 1))
        ordered = [rows[size] for size in sorted(rows)]
        path = write_table(
            TuningTable(
                version=VERSION, card=card, dtype=name, shape=shape, triton=triton.__version__, rows=ordered
            )
        )
        note = "  shared experts on a second stream" if best.overlap else ""
        print(f"{tokens:6} {measure(default):10.1f} {time:10.1f}{note}", flush=True)
    print(f"wrote {path}; workers read it when they start")
