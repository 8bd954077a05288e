"""The functions that tests of experts run inside each rank."""

import torch

from baton_runtime.layers.moe import eplb


def moes(model):
    return model.moe_layers


def holdings(engine):
    """For each MoE layer: the expert in each slot here, with the bytes of its weights."""
    layers = [moe.experts for moe in moes(engine.model)]
    return [
        [
            (expert, b"".join(_bytes(stack[index]) for stack in layer.stacks()))
            for index, expert in enumerate(layer.held)
        ]
        for layer in layers
    ]


def _bytes(tensor):
    return tensor.view(torch.uint8).cpu().numpy().tobytes()


def record_balances(engine):
    balancer, before_step, engine.balances = engine.balancer, engine.balancer.before_step, []
    balancer.before_step = lambda: before_step() or engine.balances.append(balancer.balance)


def balances(engine):
    """At the start of each step."""
    return engine.balances


def counted(engine):
    """The tokens of each slot of each layer, since its last review."""
    return [moe.experts.slots.expert_map.tokens.tolist() for moe in moes(engine.model)]


def move_in_pieces_of(_, size):
    eplb.TRANSIT_BYTES = size


def shift_experts(engine, by):
    """Every expert goes `by` slots further, whatever the load."""
    for moe in moes(engine.model):
        held = moe.experts.slots.held
        engine.balancer.rearrange(moe.experts, held[-by:] + held[:-by])
