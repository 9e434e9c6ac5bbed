"""Every setting takes effect, or is refused or warned of by name. A new one needs a line here."""

import pytest

from finetune.args import TrainArgs
from finetune.commands.check import check
from finetune.config import setting_types
from finetune.errors import UserError
from tests.test_utils import DATA_PATH, TINY_CONFIG
from train import train

FULL = {"lora.enable": False}
NO_CKPT = {"no_ckpt": True}
PLAIN_TEXT = {"data.instruct_data": "", "data.eval_instruct_data": "", "data.data": "text.txt"}

# Other settings, and the values that have no use beside them.
WARNED = [
    (
        FULL | NO_CKPT | {"data.eval_instruct_data": ""},
        {
            **{"lora.rank": 2, "lora.scaling": 1, "eval_freq": 1, "data.shuffle": True, "profile.top": 3},
            **{"ckpt_freq": 1, "ckpt_minutes": 1, "num_ckpt_keep": None},
            **{"ckpt_only_lora": False, "save_adapters": False, "parallel.reduce_dtype": "bfloat16"},
            **{"data.sheet": "One", "data.hub_commits": ["a/b=" + "0" * 40]},
        },
    ),
    (
        PLAIN_TEXT | {"no_eval": True},
        {
            **{"data.instruct.shuffle": False, "data.instruct.dynamic_chunk_fn_call": False},
            **{"data.too_long": "drop", "data.eval_instruct_data": DATA_PATH, "eval_freq": 1},
            "data.encoding": "cp1250",
        },
    ),
    ({}, {"cuda_graphs": True, "checkpoint": "offload", "data.image_folder": "."}),
]
REFUSED = [
    (FULL, {"lora.dropout": 0.1, "lora.target_modules": "wq", "lora.train_tokens": 5, "base_dtype": "nf4"}),
    (PLAIN_TEXT, {"data.system": "Be brief.", "data.prompt_template": "Sort: {text}"}),
    (NO_CKPT, {"ckpt_store": "store"}),
    ({"eval_freq": 1, "data.eval_instruct_data": ""}, {"early_stopping.patience": 1}),
    ({}, {"early_stopping.min_delta": 1, "eval_fold": 1, "resume.load": "weights", "model_revision": "v1"}),
    ({}, {"data.dataset_config": "images", "data.precompute": False, "data.columns": {"prompt": "absent"}}),
    ({}, {"wandb.run_name": "name", "wandb.offline": True, "wandb.key": "key", "profile.steps": 9}),
    ({}, {"chat_template_kwargs": {"absent": 1}, "parallel.local_sgd_steps": 2, "parallel.pp_degree": 2}),
    ({}, {"preference.loss": "dpo", "preference.beta": 1, "preference.gamma": 1, "preference.sft_weight": 1}),
    (
        {"preference.loss": "orpo"},
        {"preference.gamma": 1, "preference.sft_weight": 1, "data.data": "text.txt"},
    ),
    ({}, {f"reinforcement.{key}": 3 for key in ("prompts", "samples", "max_tokens", "beta", "timeout")}),
    ({}, {"reinforcement.weights": [1], "reinforcement.loss": "grpo", "reinforcement.teacher_dtype": "nf4"}),
    ({}, {"data.image_size": 512}),
    ({"max_steps": 1}, {"epochs": 1}),
    ({"packs_per_step": 3}, {"num_microbatches": 2}),
]
NEED_THEIR_ENVIRONMENT = ["wandb.project", "mlflow.experiment_name"]
ALWAYS_IN_EFFECT = """
    model_id_or_path backend run_dir seed cache_dir seq_len batch_size packs_per_step max_steps chat_template
    data.data data.instruct_data data.eval_fraction data.on_error data.share_prefixes lora.enable max_norm
    optim.lr optim.weight_decay optim.pct_start optim.name optim.schedule optim.betas optim.eps
    data.spellings data.inherited data.version reinforcement.rewards reinforcement.teacher
    param_dtype compile no_eval no_ckpt resume.path resume.strict log_freq tensorboard mlflow.tracking_uri
    parallel.dp_degree parallel.dp_shards parallel.tp_degree parallel.cp_degree
""".split()  # noqa: SIM905


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text("Plain words of a café. " * 30, "utf-8")


@pytest.fixture
def said_by(capsys, caplog):
    def run(command, settings):
        caplog.clear()
        caplog.set_level("INFO", "finetune")
        command(str(TINY_CONFIG), **{"run_dir": "run", "max_steps": 1} | settings)
        return capsys.readouterr().out + caplog.text

    return run


def test_every_setting_is_accounted_for():
    tried = {key for _, values in WARNED + REFUSED for key in values}
    assert {*tried, *NEED_THEIR_ENVIRONMENT, *ALWAYS_IN_EFFECT} == set(setting_types(TrainArgs))


@pytest.mark.parametrize("command", [check, train])
@pytest.mark.parametrize(("others", "values"), WARNED)
def test_a_setting_without_effect_is_named_and_the_run_goes_on(command, others, values, said_by):
    said = said_by(command, others | values)
    assert [key for key in values if f"`{key}`" not in said] == []


def test_settings_in_use_get_no_warning(said_by):
    settings = {"eval_freq": 1, "ckpt_freq": 1, "data.data": "text.txt", "data.shuffle": True}
    settings |= {"data.too_long": "drop", "data.instruct.shuffle": False}
    assert "no effect" not in said_by(check, settings | {"parallel.reduce_dtype": "bfloat16", "gpus": 2})
    assert "no effect" not in said_by(train, settings)


def test_the_others_are_refused(said_by):
    for others, values in REFUSED:
        for key, value in values.items():
            with pytest.raises(UserError, match=key):
                said_by(check, others | {key: value})


def test_a_tracker_with_nowhere_to_log_is_named(said_by, monkeypatch, tmp_path):
    for name in ("WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE", "WANDB_MODE", "MLFLOW_TRACKING_URI"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1")  # `check` connects to nothing
    monkeypatch.setenv("WANDB_CONFIG_DIR", str(tmp_path))
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    with pytest.raises(UserError, match="mlflow.tracking_uri"):
        said_by(check, {"mlflow.experiment_name": "name"})

    def warns(**settings):
        return "`wandb.project`" in said_by(check, {"wandb": {"project": "name", **settings}})

    assert warns() and not warns(offline=True)
    with monkeypatch.context() as patch:
        patch.setenv("WANDB_API_KEY", "a" * 40)
        assert not warns()
        patch.setenv("WANDB_MODE", "disabled")
        assert warns()
    (tmp_path / "netrc").write_text(f"machine 127.0.0.1 login user password {'a' * 40}\n")
    assert not warns()
