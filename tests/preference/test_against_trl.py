"""Each loss, its metrics and its gradient, against TRL's own trainers given each step as one batch."""

import functools
import math
from itertools import islice
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from peft import PeftModel, get_peft_model_state_dict
from transformers import AutoTokenizer
from trl import DPOConfig, DPOTrainer
from trl.experimental.cpo import CPOConfig, CPOTrainer
from trl.experimental.orpo import ORPOConfig, ORPOTrainer

from finetune.commands.export import export
from finetune.data.packing import Packer
from finetune.run_dir import read_metrics
from finetune.tasks.inputs import open_inputs
from tests.preference.common import EVAL_ROWS, PLAIN_STEPS, RATE, TRAIN_ROWS, adapter_of, pair_args
from tests.test_utils import MODEL_PATH, last_checkpoint, run_training, tiny_args, train_on_ranks
from tests.tiny_models import their_model, write_model
from tests.tiny_tokenizer import TEMPLATE, write_tokenizer

ROOT = Path(MODEL_PATH).parent / "trl"
STEPS = 2  # in the first, the model is still the reference
LOSSES = {
    "dpo": {"preference.beta": 0.3},
    "dpo+sft": {"preference.sft_weight": 0.4},
    "ipo": {"preference.loss": "ipo", "preference.beta": 0.5},
    "simpo": {"preference.loss": "simpo", "preference.beta": 2.0, "preference.gamma": 0.8},
    "orpo": {"preference.loss": "orpo", "preference.beta": 0.4},
}
# How a step of three packs is cut up. Of two ranks, one accumulates two packs and the other waits for it.
LAYOUTS = {"one batch": {"batch_size": 3}, "accumulated and unshared": {"data.share_prefixes": False}}
CASES = [*((loss, True) for loss in LOSSES), ("dpo+sft", False)]


@functools.cache
def base_folder():
    """TRL would also train the newline that the usual template puts after the stop token."""
    folder = write_model(ROOT / "model", "smollm2")
    return write_tokenizer(folder, chat_template=TEMPLATE.replace("<|im_end|>\n", "<|im_end|>"))


@functools.cache
def supervised_adapter():
    run = run_training(tiny_args(ROOT / "supervised", model_id_or_path=base_folder(), no_eval=True))
    return last_checkpoint(run) / "peft"


def our_args(run_dir, loss, lora, layout):
    settings = {"model_id_or_path": base_folder(), "lora.enable": lora} | PLAIN_STEPS | LOSSES[loss] | layout
    if lora:
        settings |= {"resume.path": supervised_adapter(), "resume.load": "weights"}
    return pair_args(run_dir, settings, max_steps=STEPS, packs_per_step=3)


def starting_model(lora):
    model = their_model(base_folder())
    return PeftModel.from_pretrained(model, supervised_adapter(), is_trainable=True) if lora else model


def their_trainer(preference, model, lora):
    common = {"output_dir": ROOT / "out", "use_cpu": True, "bf16": False, "gradient_checkpointing": False}
    common |= {"beta": preference.beta, "report_to": [], "remove_unused_columns": False}
    given = {
        "train_dataset": Dataset.from_list(TRAIN_ROWS + EVAL_ROWS),
        "processing_class": AutoTokenizer.from_pretrained(base_folder()),
    }
    if preference.loss == "orpo":
        return ORPOTrainer(model, args=ORPOConfig(**common), **given)
    if preference.loss == "simpo":
        more = {"loss_type": "simpo", "simpo_gamma": preference.gamma, "cpo_alpha": preference.sft_weight}
        return CPOTrainer(model, args=CPOConfig(**common, **more), **given)
    kinds = [{"dpo": "sigmoid", "ipo": "ipo"}[preference.loss], "sft"]
    config = DPOConfig(**common, loss_type=kinds, loss_weights=[1, preference.sft_weight])
    return DPOTrainer(model, None if lora else starting_model(lora), args=config, **given)


def their_metrics(trainer, indices):
    batch = trainer.data_collator([trainer.train_dataset[index] for index in indices])
    if isinstance(trainer, DPOTrainer):
        loss = trainer.compute_loss(trainer.model.train(), batch)
        metrics = {name: values[-1] for name, values in trainer._metrics["train"].items()}
    else:
        loss, metrics = trainer.get_batch_loss_metrics(trainer.model, batch)
        if getattr(trainer, "cpo_alpha", 1) == 0:
            del metrics["nll_loss"]  # it is not computed
    unlogged = ("logits/", "entropy", "num_tokens", "mean_token_accuracy")
    return loss, {"loss": loss.item()} | {k: v for k, v in metrics.items() if not k.startswith(unlogged)}


@functools.cache
def their_run(loss, lora):
    """Each step's metrics, those on the eval pairs at the end, and the weights."""
    args = our_args("unused", loss, lora, {})
    trainer = their_trainer(args.preference, starting_model(lora), lora)
    params = [param for param in trainer.model.parameters() if param.requires_grad]
    optimizer = torch.optim.SGD(params, RATE)
    (source,) = open_inputs(args).datasets.train
    packs = Packer([source], args.seq_len, args.seed)
    rows = []
    for _ in range(STEPS):
        lines = [source.place(index)[1] for pack in islice(packs, 3) for _, index in pack]
        value, metrics = their_metrics(trainer, [line - 1 for line in lines])
        value.backward()
        norm = torch.nn.utils.clip_grad_norm_(params, math.inf).item()
        rows.append(metrics | {"grad_norm": norm, "pairs": len(lines)})
        optimizer.step()
        optimizer.zero_grad()
    _, on_eval = their_metrics(trainer, range(len(TRAIN_ROWS), len(TRAIN_ROWS + EVAL_ROWS)))
    weights = get_peft_model_state_dict(trainer.model) if lora else trainer.model.state_dict()
    return rows, {f"eval_{name}": value for name, value in on_eval.items()}, weights


def assert_as_trl(run, loss, lora):
    rows, on_eval, weights = their_run(loss, lora)
    ours = [*read_metrics(run, "train"), read_metrics(run, "eval")[-1]]
    for got, wanted in zip(ours, [*rows, on_eval], strict=True):
        assert {name: got[name] for name in wanted} == pytest.approx(wanted, abs=1e-4, rel=1e-5)
    if lora:
        trained = adapter_of(run)
    else:
        export(str(run), str(run / "whole"))
        trained = their_model(run / "whole").state_dict()
    # The weights have moved by RATE times the sum of the gradients.
    torch.testing.assert_close(trained, dict(weights), atol=1e-4 * RATE, rtol=0)
    assert rows[0]["grad_norm"] > 0.01


@pytest.mark.slow
@pytest.mark.parametrize(("loss", "lora"), CASES)
def test_one_process(tmp_path, loss, lora):
    for name, layout in LAYOUTS.items():
        run = run_training(our_args(tmp_path / name, loss, lora, layout))
        assert_as_trl(run, loss, lora)
        if loss == "dpo":
            assert read_metrics(run, "train")[0]["loss"] == pytest.approx(math.log(2), abs=1e-7)


@pytest.mark.slow
def test_two_ranks(tmp_path):
    runs = [(loss, lora, {}) for loss, lora in CASES]
    runs += [("dpo+sft", True, {"parallel.tp_degree": 2})]
    train_on_ranks(2, [our_args(tmp_path / str(number), *run) for number, run in enumerate(runs)])
    for number, (loss, lora, _) in enumerate(runs):
        assert_as_trl(tmp_path / str(number), loss, lora)
