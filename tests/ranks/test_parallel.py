"""Every layout trains as one process does."""

import pytest
import torch
import torch.distributed as dist

from finetune.args import ParallelArgs
from finetune.engine.own import OwnEngine
from finetune.errors import UserError
from finetune.ranks.mesh import Degrees, fit_degrees
from finetune.tasks.inputs import open_inputs
from finetune.tasks.supervised import LanguageTask
from tests.test_utils import (
    EVAL_DATA_PATH,
    assert_same_run,
    read_metrics,
    run_training,
    saved_weights,
    setup_mp_test_dist,
    spawn_for_all_world_sizes,
    tiny_args,
    train_on_ranks,
    write_chats,
    write_native_model,
)

REPLICAS, TENSOR, CONTEXT = ({f"parallel.{axis}_degree": 2} for axis in ("dp", "tp", "cp"))
FULL, BF16 = {"lora.enable": False}, {"param_dtype": "bfloat16"}
KINDS = {
    "lora": {"lora.train_tokens": "2"},
    "full": FULL | {"checkpoint": True},
    "lora bf16": BF16 | {"checkpoint": "offload", "base_dtype": "float8"},
    "full bf16": FULL | BF16,
    # Only layers whose input is not split draw the masks that one process would.
    "dropout": {"lora.dropout": 0.3, "lora.target_modules": "[wq, w1, w3]", "checkpoint": True},
}
FP32 = ["lora", "full"]
LAYOUTS = {  # the ranks that are left over shard. Runs on four ranks are dear, so they take fewer kinds
    2: {
        "replicas": (REPLICAS, [*FP32, "lora bf16"]),
        "shards": ({}, [*FP32, "lora bf16", "full bf16"]),
        "tensor": (TENSOR, KINDS),
        "context": (CONTEXT, [*FP32, "full bf16"]),
    },
    4: {
        "replicas x shards": (REPLICAS, [*FP32, "full bf16"]),
        "shards x tensor": (TENSOR, ["lora", "full bf16"]),  # and "full" in the test below
        "shards x context": (CONTEXT, [*FP32, "lora bf16"]),
        "replicas x tensor": (REPLICAS | TENSOR, ["lora"]),
        "tensor x context": (TENSOR | CONTEXT, ["lora"]),
        "more context ranks than key heads": ({"parallel.cp_degree": 4}, ["lora"]),
    },
}


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    """A dense and an expert layer, idle experts, biases, head norms, a window, and one eval row."""
    folder = tmp_path_factory.mktemp("parallel")
    moe = {"num_experts": 13, "num_experts_per_tok": 2}
    ours = {"version": 1, "family": "qwen3_moe", "moe": moe | {"hidden_dim": 16, "dense_layers": [0]}}
    ours |= dict.fromkeys(["qkv_bias", "out_bias", "qk_norm"], True)
    return {
        "model_id_or_path": write_native_model(folder, moe=moe, sliding_window=[None, 9], lean_finetune=ours),
        "data.eval_instruct_data": write_chats(folder / "eval.jsonl", [("Count 2 from 5.", "5 6")]),
        "seq_len": 64,
        "packs_per_step": 3,
        "max_steps": 2,
        "optim.schedule": "constant",
        "optim.eps": 1e-3,  # or Adam would turn rounding in a near-zero gradient into a full step
    }


@pytest.fixture(scope="module")
def alone(tmp_path_factory, settings):
    return {
        kind: run_training(tiny_args(tmp_path_factory.mktemp("alone"), settings | KINDS[kind]))
        for kind in KINDS
    }


@pytest.mark.slow
@pytest.mark.parametrize("ranks", LAYOUTS)
def test_layouts_match_one_process(tmp_path, settings, alone, ranks):
    from tests.tiny_models import family_folder  # here, so that no rank imports transformers

    runs = [
        (kind, tiny_args(tmp_path / f"{kind}, {name}", settings | KINDS[kind] | layout))
        for name, (layout, kinds) in LAYOUTS[ranks].items()
        for kind in kinds
    ]
    if ranks == 4:  # a checkpoint that is split along two axes, taken up in another layout
        full, first = settings | KINDS["full"], tmp_path / "first/checkpoints/checkpoint_000001"
        runs += [
            ("full", tiny_args(tmp_path / "first", full | TENSOR, ckpt_freq=1)),
            ("full", tiny_args(tmp_path / "moved", full | REPLICAS | TENSOR | {"resume.path": first})),
        ]
    else:  # each rank takes the sinks of its own heads
        sinks = settings | FULL | {"model_id_or_path": family_folder("gpt_oss")}
        runs += [("sinks", tiny_args(tmp_path / "sinks", sinks | CONTEXT))]
        alone = alone | {"sinks": run_training(tiny_args(tmp_path / "sinks alone", sinks))}
        linear = settings | FULL | {"model_id_or_path": family_folder("qwen3_5_text")}
        runs += [("linear", tiny_args(tmp_path / "linear", linear))]
        alone["linear"] = run_training(tiny_args(tmp_path / "linear alone", linear))
    train_on_ranks(ranks, [args for _, args in runs])
    for kind, args in runs:
        assert_same_run(args.run_dir, alone[kind], 5e-2 if "bf16" in kind else 1e-4)


def _stopping_after(steps, args):
    plain_steps = LanguageTask.train_steps

    def interrupted(task, position):
        for number, step in enumerate(plain_steps(task, position)):
            if number == steps:
                raise InterruptedError
            yield step

    with pytest.MonkeyPatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(LanguageTask, "train_steps", interrupted)
        run_training(args)


SLOW_LINKS = {
    "fp16": FULL | {"parallel.reduce_dtype": "float16"},
    "bf16": REPLICAS | {"parallel.reduce_dtype": "bfloat16"},
    "local": REPLICAS | FULL | {"parallel.local_sgd_steps": 2, "optim.eps": 1.0, "max_norm": 99},
}


def _slow_links(rank, world_size, filename, _, folder, settings):
    setup_mp_test_dist(rank, world_size, filename)
    sent, plain_all_reduce = [], dist.all_reduce
    dist.all_reduce = lambda x, **how: sent.append((x.numel(), x.dtype)) or plain_all_reduce(x, **how)
    for name, link in SLOW_LINKS.items():
        sent.clear()
        run = run_training(tiny_args(folder / name, settings | link))
        large = [message for message in sent if message[0] > 1]
        numbers = sum(tensor.numel() for tensor in saved_weights(run).values())
        if name == "bf16":  # the adapter's gradient, once a step, whatever the accumulation
            assert large == [(numbers, torch.bfloat16)] * 5
        if name == "local":  # weights and two moments, after steps 2, 4 and 5
            assert large == [(3 * numbers, torch.float32)] * 3
        _stopping_after(4, tiny_args(folder / f"{name} resumed", settings | link))
        run_training(tiny_args(folder / f"{name} resumed", settings | link))

    _stopping_after(3, tiny_args(folder / "moved", settings | FULL | TENSOR))

    plain_loss = OwnEngine.loss
    with pytest.MonkeyPatch.context() as patch, pytest.raises(UserError, match="step 1 is not finite"):
        patch.setattr(OwnEngine, "loss", lambda *given: plain_loss(*given) * (torch.inf if rank else 1))
        run_training(tiny_args(folder / "one bad replica", settings | SLOW_LINKS["local"]))

    other_data = {"data.instruct_data": EVAL_DATA_PATH} if rank else {}
    with pytest.raises(UserError, match="machines read different data"):
        run_training(tiny_args(folder / "uneven", other_data))


@pytest.mark.slow
def test_slow_links_and_resuming_in_another_layout(tmp_path, settings):
    settings = settings | {"packs_per_step": 4, "max_steps": 5, "ckpt_freq": 3, "eval_freq": 3}
    spawn_for_all_world_sizes(_slow_links, [2], [tmp_path, settings])
    for name, link in SLOW_LINKS.items():
        assert_same_run(tmp_path / f"{name} resumed", tmp_path / name, tolerance=0)
        plain = {key: value for key, value in link.items() if not key.startswith("parallel")}
        alone = run_training(tiny_args(tmp_path / f"{name} alone", settings | plain))
        # With Adam's eps at 1, an update is almost linear in the gradient, so late averaging is close.
        torch.testing.assert_close(saved_weights(tmp_path / name), saved_weights(alone), atol=1e-3, rtol=0)
        assert read_metrics(tmp_path / name, "loss") != read_metrics(alone, "loss")
    assert read_metrics(tmp_path / "local", "step", "eval") == [0, 4, 5]
    assert_same_run(run_training(tiny_args(tmp_path / "moved", settings | FULL)), tmp_path / "fp16 alone")


def test_degrees_fill_the_ranks():
    assert fit_degrees(ParallelArgs(), 8) == Degrees(shards=8)
    assert fit_degrees(ParallelArgs(dp_shards=1), 8) == Degrees(replicas=8)
    assert fit_degrees(ParallelArgs(dp_degree=2, tp_degree=2), 16) == Degrees(replicas=2, shards=4, tp=2)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"tp_degree": 4}, r"can be \[1, 2, 3, 6\]"),
        ({"dp_degree": 4}, "1 x 6, 2 x 3, 3 x 2, 6 x 1"),
        ({"dp_degree": 2, "dp_shards": 2}, "2 x 2, but 6"),
        ({"local_sgd_steps": 4}, "needs replicas"),
        ({"pp_degree": 2}, "not for training"),
    ],
)
def test_degrees_that_do_not_fit_the_ranks_are_refused_with_choices(given, message):
    with pytest.raises(UserError, match=message):
        fit_degrees(ParallelArgs(**given), 6)


@pytest.mark.parametrize(
    ("key", "message"), [("tp", r"2 key heads.*\[1, 2\]"), ("cp", r"4 query.*\[1, 2, 4\]")]
)
def test_degrees_that_do_not_fit_the_heads_are_refused_with_choices(key, message):
    with pytest.raises(UserError, match=message):
        open_inputs(tiny_args("run", {f"parallel.{key}_degree": 3}))
