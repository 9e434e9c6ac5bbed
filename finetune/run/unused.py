"""Warnings for settings that a run has no use for. One that has its default value counts as not given."""

from collections.abc import Iterable

from finetune.args import TrainArgs
from finetune.run.record import dotted_settings

SAVING = ("ckpt_freq", "ckpt_minutes", "num_ckpt_keep", "ckpt_only_lora", "save_adapters")


def unused_settings(args: TrainArgs, has_eval: bool, ranks: int) -> list[str]:
    data = args.data
    cases = [
        (not args.lora.enable, "with `lora.enable: false`", ["lora.rank", "lora.scaling"]),
        (args.no_ckpt, "with `no_ckpt`", SAVING),
        (args.no_eval, "with `no_eval`", ["data.eval_instruct_data", "eval_freq"]),
        (not has_eval and not args.no_eval, "without eval data", ["eval_freq"]),
        (
            not data.data,
            "without `data.data`. Conversations follow `data.instruct.shuffle`",
            ["data.shuffle"],
        ),
        (not data.instruct_data, "without `data.instruct_data`", ["data.instruct.shuffle"]),
        (not args.profile.steps, "without `profile.steps`", ["profile.top"]),
        (ranks == 1, "on the gradients of one rank, which are not sent", ["parallel.reduce_dtype"]),
    ]
    return [line for applies, why, keys in cases if applies for line in _warnings(args, keys, why)]


def unused_by_plain_text(args: TrainArgs) -> list[str]:
    keys = ["data.too_long", "data.instruct.dynamic_chunk_fn_call"]
    return _warnings(args, keys, "on plain text, and the data has no conversation")


def _warnings(args: TrainArgs, keys: Iterable[str], why: str) -> list[str]:
    given = dotted_settings(args)
    defaults = dotted_settings(TrainArgs())
    return [f"`{key}` has no effect {why}" for key in keys if given[key] != defaults[key]]
