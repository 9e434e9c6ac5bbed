"""Builds a model of transformers, adds adapters and sharding, then streams the weights in."""

import torch

from finetune.args import LoraArgs
from finetune.fallback.settings import targets_in
from finetune.ranks.distributed import get_device
from finetune.ranks.mesh import Parallel
from finetune.shards import fill
from model.fallback.network import AdaptedLinear, Network
from model.formats.tensor_file import Tensors
from model.lora import initial_adapter, plain_name


def prepare_to_train(network: Network, lora: LoraArgs, dtype: torch.dtype, parallel: Parallel) -> None:
    if lora.enable:
        network.requires_grad_(False)
        for name, module in targets_in(network, lora).items():
            with torch.device("meta"):
                network.set_submodule(name, AdaptedLinear(module, lora.rank, lora.scaling, lora.dropout))
    else:
        text = {*network.decoder.parameters(), *network.model.get_output_embeddings().parameters()}
        for param in network.parameters():
            param.requires_grad_(param.requires_grad and param in text)
    trained = {param for param in network.parameters() if param.requires_grad}
    for param in trained:
        param.data = param.data.to(dtype)  # the optimizer keeps their fp32 masters

    # A weight can belong to one sharded unit only, so blocks that share any are gathered all at once.
    tied = {network.get_parameter(name) for name in network.tied_names()}
    blocks = list(network.blocks) if tied.isdisjoint(network.blocks.parameters()) else []
    parallel.shard(network, blocks, trained if lora.enable else set())


def load_weights(network: Network, weights: Tensors, seed: int = 0) -> None:
    _allocate(network, get_device())
    generator = torch.Generator().manual_seed(seed)  # the same adapter on every rank and device
    for name, param in network.named_parameters():
        if ".lora_A." in name or ".lora_B." in name:
            fill(param, initial_adapter(name, param.shape, generator))
        else:
            fill(param, weights.read(plain_name(name)))
    for name, buffer in network.named_buffers():
        if name in weights.shapes:
            fill(buffer, weights.read(name))


def _allocate(network: Network, device: torch.device) -> None:
    """`to_empty` alone would wipe the buffers that the model computed, and untie its weights."""
    buffers = {name: buffer.to(device) for name, buffer in network.named_buffers(remove_duplicate=False)}
    tied = network.tied_names()
    network.to_empty(device=device)
    kept = buffers | {name: network.get_parameter(first_name) for name, first_name in tied.items()}
    for name, tensor in kept.items():
        module, _, part = name.rpartition(".")
        setattr(network.get_submodule(module), part, tensor)
