"""All that a run reads before it needs weights. `finetune check` stops here."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch

from finetune.args import TrainArgs
from finetune.build.adapters import targets_in
from finetune.build.hub import ModelSource, find_model, revision_to_use
from finetune.build.train_tokens import token_ids_to_train
from finetune.data.accounts import Datasets
from finetune.data.dataset import load_datasets
from finetune.data.prompts import NO_PROMPTS
from finetune.data.run_length import epochs_for
from finetune.data.tokenize.tokenizer import Tokenizer, load_tokenizer
from finetune.errors import UserError
from finetune.language.eval_rows import prompts_known_to
from finetune.run.unused import unused_by_plain_text
from model.args import ModelArgs
from model.families.known import new_network
from model.formats.reader import quantisation_of

if TYPE_CHECKING:
    from finetune.run.resume import Earlier


@dataclass
class Inputs:
    model_source: ModelSource
    tokenizer: Tokenizer
    datasets: Datasets
    trained_token_ids: list[int]
    notices: list[str]


def _require_settings_fit(args: TrainArgs, model: ModelArgs) -> None:
    if model.is_fallback:
        from finetune.fallback.settings import require_honoured

        return require_honoured(args, model)
    with torch.device("meta"):
        targets_in(new_network(model), args.lora)
    if args.base_dtype:
        from finetune.build.quantise import check_base_dtype

        check_base_dtype(args.base_dtype, model)
    if args.parallel.tp_degree > 1 or args.parallel.cp_degree > 1:
        from finetune.ranks.layouts import require_model_splits

        require_model_splits(args.parallel, model, args.base_dtype)


def _past_the_context(datasets: Datasets, context: int) -> list[str]:
    longest = max(data.longest for data in datasets.train)
    if longest <= context:
        return []
    return [
        f"The longest sample has {longest} tokens, but the model was made for "
        f"{context}. Lower `seq_len` unless you mean to extend its context."
    ]


def context_of(model: ModelArgs) -> int | None:
    """The longest sample that it was made for and can compute."""
    return min(filter(None, [model.max_positions, model.length_limit]), default=None)


def _known_prompts(
    args: TrainArgs, model: ModelSource, earlier: "Earlier | None", notices: list[str]
) -> np.ndarray:
    """Those that the weights which the run starts from were trained on."""
    if args.data.version == 1:  # its eval rows stay as they were
        return NO_PROMPTS
    places = [model.folder]
    found = earlier and (earlier.own or earlier.other)
    if found and found.is_on_disk:
        places.append(found.folder)
    elif args.resume.path:
        places.append(Path(args.resume.path).expanduser())
    return np.concatenate([prompts_known_to(place, args.cache_folder, notices.append) for place in places])


def open_inputs(
    args: TrainArgs, hub_commit: str | None = None, date: str = "", earlier: "Earlier | None" = None
) -> Inputs:
    """It fills in what `args` leaves to the data, such as `seq_len`. The last three are a stored run's."""
    fingerprint = earlier.base_fingerprint if earlier else ""
    source = find_model(args.model_id_or_path, revision_to_use(args, hub_commit), args.backend, fingerprint)
    _require_settings_fit(args, source.args)
    tokenizer = load_tokenizer(
        source.folder,
        args.chat_template,
        args.chat_template_kwargs,
        date,
        args.data.instruct.dynamic_chunk_fn_call,
    )
    if tokenizer.vocab_size > source.args.vocab_size:
        raise UserError(
            f"The tokenizer in {source.name} has {tokenizer.vocab_size} tokens, but the model has rows for "
            f"only {source.args.vocab_size}. Use the tokenizer that the model was published with"
        )
    token_ids = token_ids_to_train(args.lora.train_tokens, tokenizer)
    if args.data.version > 1:
        tokenizer.allow_in_data(token_ids)
    notices = list(tokenizer.notices)
    known = _known_prompts(args, source, earlier, notices)
    datasets = load_datasets(args, tokenizer, context_of(source.args), known)
    if not (args.max_steps or args.epochs):
        args.epochs = epochs_for(args, datasets.train)
    if source.args.is_fallback:
        from finetune.fallback.settings import require_positions

        require_positions(source.args, [*datasets.train, *datasets.eval])

    widest = max(data.longest for data in [*datasets.train, *datasets.eval])
    too_long = source.args.why_too_long(widest)
    if too_long:
        raise UserError(f"A sample has {widest} tokens, {too_long}. Lower `seq_len`, or see docs/models.md")

    if all(account.source.cached.rows["is_text"].all() for account in datasets.accounts):
        notices += unused_by_plain_text(args)
    quantisation = quantisation_of(source.folder, source.native)
    if quantisation and not args.base_dtype:
        notices.append(
            f"The model's {quantisation.name} weights are widened to train on, and exports are unquantised. "
            "With LoRA, `base_dtype: float8` or `nf4` keeps them small."
        )
    if source.args.max_positions:
        notices += _past_the_context(datasets, source.args.max_positions)
    return Inputs(source, tokenizer, datasets, token_ids, notices)
