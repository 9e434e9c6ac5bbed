"""Every tiny model trains as it does in transformers + PEFT, which run each sample alone.

Packed logits, greedy text and checkpoints are compared for each in test_model.py, test_generate.py and
test_exports.py.
"""

import shutil
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from peft import PeftModel

from finetune.args import LoraArgs
from finetune.build.memory import Keep, MemoryPlan
from finetune.commands.export import export
from finetune.data.batches import build_batch
from finetune.data.packing import Packer
from finetune.data.types import Sample
from finetune.engine.own import OwnEngine
from finetune.model.formats.adapters import write_peft
from finetune.model.formats.reader import WeightReader, read_args
from finetune.ranks.mesh import Parallel
from finetune.tasks.inputs import open_inputs
from finetune.wrapped_model import load_model
from tests.test_utils import read_metrics, run_training, saved_weights, tiny_args
from tests.tiny_models import FAMILIES, TOKENS, family_folder, their_logits, their_model

CPU = torch.device("cpu")


def related_samples():
    """Forks near the root, past a chunk and past a window; a sample inside another; and a stranger."""
    tokens = TOKENS.numpy()
    sequences = [
        tokens,
        np.concatenate([tokens[:70], tokens[:9]]),
        np.concatenate([tokens[:20], tokens[40:60]]),
        np.concatenate([tokens[:22], tokens[5:8]]),
        np.concatenate([tokens[:1], tokens[30:36]]),
        tokens[:12],
        tokens[60:],
    ]
    return [Sample(ids, np.arange(len(ids)) >= len(ids) // 3) for ids in sequences]


def their_summed_loss(model, samples):
    total = 0
    for tokens, trained in samples:
        ids, trained = torch.tensor(tokens.astype(int)), torch.tensor(trained[1:])
        logits = model(input_ids=ids[None, :-1], use_cache=False).logits[0]
        total += F.cross_entropy(logits[trained], ids[1:][trained], reduction="sum")
    return total


def assert_ten_steps_match(run, args, theirs):
    """Trains `theirs`, in place, on the run's packs."""
    params = [param for param in theirs.parameters() if param.requires_grad]
    optimizer = torch.optim.AdamW(params, 3e-3, betas=(0.9, 0.95), eps=1e-4, weight_decay=0.1)
    (source,) = open_inputs(args).datasets.train
    losses, norms = [], []
    for pack in islice(Packer([source], args.seq_len, args.seed), 10):
        samples = [source.sample(index) for _, index in pack]
        loss = their_summed_loss(theirs, samples) / sum(sample.trained.sum() for sample in samples)
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(params, 1.0).item())
        optimizer.step()
        optimizer.zero_grad()
    assert read_metrics(run, "loss") == pytest.approx(losses, abs=1e-4)
    assert read_metrics(run, "grad_norm") == pytest.approx(norms, rel=1e-4)


def our_loss_and_gradients(folder, share_prefixes, plan=False, padding=0):
    model = load_model(folder, LoraArgs(enable=False), plan, torch.float32)
    batch = build_batch(related_samples(), share_prefixes)
    loss = OwnEngine(model, Parallel(), CPU, torch.float32).loss(batch.padded(len(batch.x) + padding))
    loss.backward()
    trained = {name: param for name, param in model.named_parameters() if param.requires_grad}
    return loss.item(), {name: param.grad for name, param in trained.items()}


@pytest.mark.parametrize("family", FAMILIES)
def test_packed_and_shared_gradients_match_transformers(tmp_path, family):
    folder = family_folder(family)
    theirs = their_model(folder)
    their_loss = their_summed_loss(theirs, related_samples())
    their_loss.backward()
    # Saved in the weights' place, their gradients come back under our names.
    for param in theirs.parameters():
        param.data = torch.zeros_like(param) if param.grad is None else param.grad
    theirs.save_pretrained(tmp_path)
    their_gradients = WeightReader(tmp_path)

    layers = read_args(folder).n_layers
    lean = MemoryPlan(tuple(Keep(1 + layer % 4) for layer in range(layers)))
    tiled = MemoryPlan((Keep.INPUT,) * layers, tile=50)
    for share_prefixes, plan, padding in ((False, False, 0), (True, lean, 5), (True, tiled, 0)):
        loss, gradients = our_loss_and_gradients(folder, share_prefixes, plan, padding)
        assert loss == pytest.approx(their_loss.item(), rel=1e-5)
        for name, gradient in gradients.items():
            wanted = their_gradients.read(name)
            assert (gradient - wanted).norm() <= 1e-4 * wanted.norm() + 1e-5, (name, share_prefixes, plan)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_ten_steps_and_both_exports_match_peft(tmp_path, family):
    folder = family_folder(family)
    # With a smaller `eps`, Adam would turn rounding in a near-zero gradient into a full step.
    optim = {"optim.schedule": "constant", "optim.pct_start": 0, "optim.eps": 1e-4, "optim.lr": 3e-3}
    settings = optim | {"model_id_or_path": folder, "no_eval": True}
    if read_args(folder).moe and not read_args(folder).own_blocks:
        settings["lora.target_modules"] = "wq,wk,wv,wo"  # PEFT gives these experts' gate and up one A
    args = tiny_args(tmp_path / "run", settings, max_steps=10)
    run = run_training(args)

    start = load_model(folder, args.lora, False, torch.float32, seed=args.seed)
    adapter = {name: param for name, param in start.named_parameters() if param.requires_grad}
    weights = SimpleNamespace(shapes={name: param.shape for name, param in adapter.items()}, read=adapter.get)
    write_peft(tmp_path, weights, start.args, args.lora.rank, args.lora.scaling, 0.0, [], str(folder))
    theirs = PeftModel.from_pretrained(their_model(folder), tmp_path, is_trainable=True)
    assert_ten_steps_match(run, args, theirs)

    wanted = their_logits(theirs)
    assert (wanted - their_logits(their_model(folder))).abs().max() > 0.01
    export(str(run), str(tmp_path / "merged"))
    export(str(run), str(tmp_path / "adapter"), format="peft")
    merged = their_model(tmp_path / "merged")
    assert type(merged) is type(their_model(folder))
    for model in (merged, PeftModel.from_pretrained(their_model(folder), tmp_path / "adapter")):
        torch.testing.assert_close(their_logits(model), wanted, atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_a_bf16_run_on_an_fp8_base_learns_and_resumes_exactly(tmp_path, family):
    settings = {"model_id_or_path": family_folder(family), "param_dtype": "bfloat16", "base_dtype": "float8"}
    whole = run_training(tiny_args(tmp_path / "whole", settings, ckpt_freq=2))
    before, after = read_metrics(whole, "eval_loss", "eval")
    assert after < before

    shutil.copytree(whole, tmp_path / "resumed", ignore=shutil.ignore_patterns("checkpoint_000003"))
    resumed = run_training(tiny_args(tmp_path / "resumed", settings, ckpt_freq=2))
    torch.testing.assert_close(saved_weights(resumed), saved_weights(whole), atol=0, rtol=0)
