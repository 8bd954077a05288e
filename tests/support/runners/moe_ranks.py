"""The functions that tests of experts run inside each rank."""

import torch

from baton_runtime.layers.moe import eplb


def moes(model):
    return model.moe_layers


def holdings(runner):
    """For each MoE layer: the expert in each slot here, with the bytes of its weights."""
    layers = [moe.experts for moe in moes(runner.model)]
    return [
        [
            (expert, b"".join(_bytes(stack[index]) for stack in layer.stacks()))
            for index, expert in enumerate(layer.held)
        ]
        for layer in layers
    ]


def _bytes(tensor):
    return tensor.view(torch.uint8).cpu().numpy().tobytes()


def record_balances(runner):
    balancer, before_step, runner.balances = runner.balancer, runner.balancer.before_step, []
    balancer.before_step = lambda: before_step() or runner.balances.append(balancer.balance)


def balances(runner):
    """At the start of each step."""
    return runner.balances


def counted(runner):
    """The tokens of each slot of each layer, since its last review."""
    return [moe.experts.slots.expert_map.tokens.tolist() for moe in moes(runner.model)]


def move_in_pieces_of(_, size):
    eplb.TRANSIT_BYTES = size


def shift_experts(runner, by):
    """Every expert goes `by` slots further, whatever the load."""
    for moe in moes(runner.model):
        held = moe.experts.slots.held
        runner.balancer.rearrange(moe.experts, held[-by:] + held[:-by])
