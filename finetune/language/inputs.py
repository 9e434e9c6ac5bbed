"""All that a run reads before it needs weights. `finetune check` stops here."""

from dataclasses import dataclass

import torch

from finetune.args import TrainArgs
from finetune.build.adapters import targets_in
from finetune.build.hub import ModelSource, find_model
from finetune.build.train_tokens import token_ids_to_train
from finetune.data.accounts import Datasets
from finetune.data.dataset import load_datasets
from finetune.data.tokenize.tokenizer import Tokenizer, load_tokenizer
from finetune.errors import UserError
from model.families.known import new_network
from model.formats.reader import quantisation_of


@dataclass
class Inputs:
    model_source: ModelSource
    tokenizer: Tokenizer
    datasets: Datasets
    trained_token_ids: list[int]
    notices: list[str]


def open_inputs(args: TrainArgs, hub_commit: str | None = None, date: str = "") -> Inputs:
    source = find_model(args.model_id_or_path, hub_commit)
    with torch.device("meta"):
        targets_in(new_network(source.args), args.lora)
    if args.base_dtype:
        from finetune.build.quantise import check_base_dtype

        check_base_dtype(args.base_dtype, source.args)
    if args.parallel.tp_degree > 1 or args.parallel.cp_degree > 1:
        from finetune.ranks.layouts import require_model_splits

        require_model_splits(args.parallel, source.args, args.base_dtype)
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
    datasets = load_datasets(args, tokenizer)

    widest = max(int(data.sizes.max(initial=0)) for data in [*datasets.train, *datasets.eval])
    too_long = source.args.why_too_long(widest)
    if too_long:
        raise UserError(f"A sample has {widest} tokens, {too_long}. Lower `seq_len`, or see docs/models.md")

    notices = list(tokenizer.notices)
    quantisation = quantisation_of(source.folder)
    if quantisation and not args.base_dtype:
        notices.append(
            f"The model's {quantisation.name} weights are widened to train on, and exports are unquantised. "
            "With LoRA, `base_dtype: float8` or `nf4` keeps them small."
        )
    longest = max(int(data.sizes.max()) for data in datasets.train)
    if source.args.max_positions and longest > source.args.max_positions:
        notices.append(
            f"The longest sample has {longest} tokens, but the model was made for "
            f"{source.args.max_positions}. Lower `seq_len` unless you mean to extend its context."
        )
    return Inputs(source, tokenizer, datasets, token_ids, notices)
