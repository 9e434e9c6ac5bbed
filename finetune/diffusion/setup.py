"""All that a diffusion run reads and checks before it needs weights. `finetune check` stops here."""

from fnmatch import fnmatchcase

import numpy as np

from finetune.args import TrainArgs, require
from finetune.build.hub import revision_to_use
from finetune.data.findings import count_of, printable
from finetune.data.hold_out import fold_of
from finetune.data.order import ORDER_VERSION
from finetune.data.too_long import SEQ_LEN
from finetune.diffusion.dataset import Dataset, digests_to_hold_out, fingerprint, read_samples
from finetune.diffusion.families import Family
from finetune.diffusion.network import feed_forwards, lora_targets
from finetune.diffusion.pipeline import Pipeline
from finetune.ranks.distributed import together
from finetune.ranks.layouts import require_divides
from finetune.run.record import dotted_settings

# Every other setting is refused unless it has its default, a new one included.
APPLIES = (
    *("model_id_or_path", "model_revision", "backend", "run_dir", "seed", "cache_dir"),
    *("data.dataset_config", "data.precompute", "data.encoding", "data.eval_fraction", "eval_fold"),
    "data.version",
    *("batch_size", "num_microbatches", "packs_per_step", "max_steps", "epochs", "optim.*", "max_norm"),
    *("lora.enable", "lora.rank", "lora.scaling", "lora.dropout", "lora.target_modules"),
    *("param_dtype", "base_dtype", "checkpoint", "compile", "cuda_graphs"),
    *("eval_freq", "no_eval", "early_stopping.*"),
    *("ckpt_*", "num_ckpt_keep", "no_ckpt", "save_adapters", "resume.*"),
    *("parallel.dp_*", "parallel.[tc]p_degree", "parallel.reduce_dtype", "parallel.local_sgd_steps"),
    *("log_freq", "tensorboard", "wandb.*", "mlflow.*", "profile.*"),
)
# These have no effect either. They were the defaults, and so stand in stored runs.
STORED_DEFAULTS = {"seq_len": SEQ_LEN, "data.too_long": "drop"}
STEPS = 100  # without `max_steps` or `epochs`
SPLIT_TEXT_TOKENS = 512  # Flux spreads its text over the ranks too


def open_pipeline_and_data(args: TrainArgs, hub_commit: str | None = None) -> tuple[Pipeline, Dataset]:
    """Call it on every rank. It fills in what `args` leaves open."""
    with together():
        _require_settings_apply(args)
        args.seq_len = SEQ_LEN  # each sample counts as one full pack
        if not (args.max_steps or args.epochs):
            args.max_steps = STEPS
        pipeline = Pipeline(args.model_id_or_path, revision_to_use(args, hub_commit))
        lora_targets(pipeline.family.pipe.transformer, args.lora)
        if args.parallel.cp_degree > 1:
            _require_context_splits(args.parallel.cp_degree, pipeline.family)
        if args.parallel.tp_degree > 1:
            _require_feed_forwards_split(args.parallel.tp_degree, pipeline.family)
    dataset = load_dataset(args, pipeline.family)
    with together():
        for size in sorted({sample.size for sample in dataset.train + dataset.eval}):
            tokens = {f"tokens of a sample at {size}": pipeline.family.tokens(size)}
            require_divides("cp_degree", args.parallel.cp_degree, tokens)
    return pipeline, dataset


def load_dataset(args: TrainArgs, family: Family) -> Dataset:
    """Call it on every rank."""
    samples, notices = read_samples(args.data.dataset_config, args.cache_folder, family, args.data.code_page)
    digests = [sample.digest for sample in samples]
    with together():
        if args.eval_fold:
            held = set(fold_of(np.array(digests), args.eval_fold, args.folds))
        else:
            held = digests_to_hold_out(digests, args.data.eval_fraction)
    train = [sample for sample in samples if sample.digest not in held]
    held_out = [sample for sample in samples if sample.digest in held]
    if held_out and args.no_eval:
        notices.append(
            f"`data.eval_fraction` holds out {count_of(len(held_out), 'sample')}, despite `no_eval`"
        )
        held_out = []
    return Dataset(train, held_out, [printable(notice) for notice in notices])


def fingerprints_of(pipeline: Pipeline, dataset: Dataset) -> dict[str, str]:
    return {
        "base weights": pipeline.fingerprint,
        "training data (its files, captions or sizes)": fingerprint(dataset.train),
        "order in which this release draws samples": str(ORDER_VERSION),
    }


def _require_settings_apply(args: TrainArgs) -> None:
    defaults = dotted_settings(TrainArgs())
    for key, value in dotted_settings(args).items():
        applies = any(fnmatchcase(key, pattern) for pattern in APPLIES)
        is_default = value in (defaults.get(key, ...), STORED_DEFAULTS.get(key, ...))
        require(applies or is_default, key, "does not apply to diffusion. Remove it")
    require(args.backend != "transformers", "backend", "is for language models. Remove it")
    require(args.checkpoint != "offload", "checkpoint", "cannot be `offload` for diffusion. Use true")
    require(args.base_dtype != "nf4", "base_dtype", "cannot be nf4 for diffusion. Use float8")


def _require_context_splits(degree: int, family: Family) -> None:
    require(family.splits_context, "parallel.cp_degree", "is for Flux and Wan only. Set it to 1")
    sizes = {"heads": family.config.num_attention_heads}
    if "txt_ids" in family.pipe.transformer._cp_plan[""]:
        sizes["text tokens"] = SPLIT_TEXT_TOKENS
    require_divides("cp_degree", degree, sizes)


def _require_feed_forwards_split(degree: int, family: Family) -> None:
    for module in feed_forwards(family.pipe.transformer):
        columns = module.net[2].in_features
        is_plain = module.net[0].proj.out_features == columns
        require(is_plain, "parallel.tp_degree", "cannot split this model's gated feed-forward. Set it to 1")
        require_divides("tp_degree", degree, {"feed-forward columns": columns})
