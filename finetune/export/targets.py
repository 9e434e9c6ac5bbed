"""What an export format has to provide, and the formats that hold safetensors."""

import json
import logging
import shutil
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from finetune.build.base_model import as_user_errors
from finetune.errors import UserError, require
from finetune.evaluate.held_out import RunData
from finetune.export import usage
from finetune.export.programs import Program, ask_transformers
from finetune.export.tokenizer import add_tokenizer_json, add_wording, prepare_for_llama_cpp
from finetune.export.training_rows import answers_are_fixed
from finetune.export.weights import RoundedWeights, dtype_name
from finetune.files import json_bytes, read_json, write_atomically
from finetune.inference.saved import open_saved
from finetune.model.args import ModelArgs, ModelError
from finetune.model.formats.adapters import make_portable, read_adapter
from finetune.model.formats.hf import config_from_args, write_hf_model
from finetune.model.formats.native import OUR_KEY, params_from_args, write_native_model
from finetune.model.formats.reader import PROCESSOR_FILES

logger = logging.getLogger(__name__)

GENERATION_CONFIG = "generation_config.json"
UNSTATED_LENGTH = 32768  # Mistral's params.json may give no context length, and llama.cpp needs one


class Options(NamedTuple):
    """The options of `finetune export` that only some formats take, with their defaults."""

    dtype: str = "auto"
    shard_gb: float | None = None
    quant: str = "auto"
    llama_cpp: str = ""


class Target(ABC):
    """One model's export in one format. The constructor writes nothing, and raises early where it can."""

    takes: tuple[str, ...]  # the fields of `Options` that this format accepts
    library: str  # the model card's `library_name`
    title: str
    is_adapter = False
    has_fixed_date = False  # whether the chat template keeps the training's date, instead of today's

    def __init__(self, path: str, base: str, options: Options) -> None:
        self.options = options
        self.saved = saved = open_saved(path, base)
        if saved.adapter and self.is_adapter:
            saved.whole = None
        saved.prefer_adapter()
        require(not (base and saved.whole), "--base", "has no use here: PATH is a whole model")
        if not (saved.whole or self.is_adapter):
            saved.check_base()
        self.tokenizer = saved.tokenizer()
        self.wording = saved.settings.data.wording
        self.replies = RunData(saved, self.tokenizer).replies

    @property
    def args(self) -> ModelArgs:
        return (self.saved.whole or self.saved.base).args

    @abstractmethod
    def write(self, folder: Path) -> None:
        """Writes the export. Afterwards `self.saved` describes the written, possibly rounded, weights."""

    def usage(self, folder: Path, name: str) -> list[str]:
        """The model card's paragraphs on how to run the export."""
        return usage.in_transformers(self.saved, self.tokenizer, self.is_adapter)

    def programs(self) -> dict[str, Program]:
        """The installed programs that `--verify` runs the export in, by name. Raises if there are none."""
        needed = ["transformers", "peft"] if self.is_adapter else ["transformers"]
        if missing := " ".join(name for name in needed if not find_spec(name)):
            raise UserError(f"--verify has nothing to load the export in. Run: pip install {missing}")
        return {"PEFT" if self.is_adapter else "transformers": ask_transformers}

    def say_how_to_run(self, out: Path) -> None:
        if self.saved.needed_dtype:
            logger.info(f"Load it in its own dtype. vLLM needs --dtype {self.saved.needed_dtype}")

    def _write_tokenizer(self, folder: Path, with_tokenizer_json: bool = True) -> None:
        self.tokenizer.save(folder)
        if with_tokenizer_json:
            add_tokenizer_json(folder, self.tokenizer)
        add_wording(folder, self.wording)
        if answers_are_fixed(self.saved, self.replies):
            make_greedy(folder)

    def _copy_processor(self, folder: Path) -> None:
        """Copies a vision model's processor files from its base: adapters and old checkpoints lack them."""
        with suppress(UserError):
            for file in self.saved.base.folder.glob(PROCESSOR_FILES):
                shutil.copyfile(file, folder / file.name)
        self.tokenizer.vision.save(folder)


class HfTarget(Target):
    """A merged model for transformers, and for the tools that read its folders."""

    takes: tuple[str, ...] = ("dtype", "shard_gb")
    library = "transformers"
    title = "A model"

    def write(self, folder: Path) -> None:
        self._write_tokenizer(folder)
        self._write_config(folder)  # first, so that a refusal comes before any download
        self._write_weights(folder, RoundedWeights(self.saved, self.options.dtype))

    def _write_config(self, folder: Path) -> None:
        """Writes config.json and generation_config.json. `folder` must already hold the tokenizer."""
        args, tokenizer = self.args, self.tokenizer
        self._copy_processor(folder)
        prepare_for_llama_cpp(folder, self.saved, tokenizer)
        generation = read_json(folder / GENERATION_CONFIG) | {"eos_token_id": tokenizer.stop_ids}
        # A model that transformers runs keeps its config's token ids: some count positions from the pad id.
        if args.is_fallback:
            config: dict[str, Any] = json.loads(args.config_json)
        else:
            named = read_json(folder / "tokenizer_config.json")
            ids: dict[str, Any] = {  # explicit None, or transformers would use the family's default id
                f"{key}_id": tokenizer.token_id(named[key]) if isinstance(named.get(key), str) else None
                for key in ("bos_token", "pad_token")
            }
            generation = ids | generation
            ids["eos_token_id"] = tokenizer.stop_ids[0]
            length = args.max_positions or UNSTATED_LENGTH
            config = config_from_args(replace(args, max_positions=length)) | ids
            if args.wrapper:
                config["text_config"] |= ids
                if args.family.startswith("gemma4"):  # it replaces image tokens by this id
                    config["text_config"]["pad_token_id"] = args.image_stand_in
        (folder / GENERATION_CONFIG).write_bytes(json_bytes(generation))
        (folder / "config.json").write_bytes(json_bytes(config))

    def _write_weights(self, folder: Path, weights: RoundedWeights) -> None:
        shard_bytes = (self.options.shard_gb or 5) * 1e9
        if self.args.is_fallback:
            from finetune.model.fallback.files import write_model

            # Unrounded, since this writer keeps some tensors in fp32.
            write_model(folder, weights.stored, weights.read_unrounded, weights.dtype, shard_bytes)
        else:
            update_json(folder / "config.json", torch_dtype=dtype_name(weights.dtype))
            write_hf_model(folder, weights.stored, weights.read, weights.dtype, shard_bytes)
        self.tokenizer.vision.save(folder)  # again, as the weights come with the base's processor files
        self.saved = weights.exported()


class MistralTarget(Target):
    """A merged model for mistral-inference and vLLM."""

    takes = ("dtype",)
    library = "vllm"
    title = "A Mistral-native model"

    def write(self, folder: Path) -> None:
        if self.args.is_fallback:
            raise ModelError("Mistral's params.json cannot describe a model that transformers runs")
        params = params_from_args(self.args)
        if unsaid := sorted(params.pop(OUR_KEY).keys() - {"version", "family"}):
            raise ModelError(f"Mistral's params.json cannot hold this model's `{'`, `'.join(unsaid)}`")
        if "yarn" in params:
            logger.warning("This model uses YaRN, which vLLM applies and mistral-inference ignores.")
        (folder / "params.json").write_bytes(json_bytes(params))
        self._write_tokenizer(folder, with_tokenizer_json=False)
        if (folder / "tokenizer.json").is_file():
            logger.warning("The tokenizer is not one of Mistral's, so mistral-chat cannot load it.")
            (folder / "tokenizer.model").unlink(missing_ok=True)  # or it is read as Mistral's v1 tokenizer

        weights = RoundedWeights(self.saved, self.options.dtype)
        file = folder / "consolidated.safetensors"
        write_native_model(file, weights.stored, weights.read, weights.dtype)
        self.saved = weights.exported()

    def usage(self, folder: Path, name: str) -> list[str]:
        commands = ["finetune chat ."]
        if not (folder / "tokenizer.json").is_file():
            commands.append("mistral-chat . --instruct --max_tokens 256 --temperature 0")
        return usage.in_shell(commands, self.wording) + usage.dtype_advice(self.saved)

    def programs(self) -> dict[str, Program]:
        raise UserError("--verify cannot run mistral-inference or vLLM. Leave it out, or verify --format hf")


class PeftTarget(Target):
    """The adapter alone, in PEFT's format. It can be exported without the base model."""

    takes = ()
    library = "peft"
    title = "A LoRA adapter"
    is_adapter = True

    def write(self, folder: Path) -> None:
        saved = self.saved
        if not saved.adapter:
            raise UserError("PATH is a whole model, which has no adapter to export. Use --format hf")
        self._write_tokenizer(folder)
        self._copy_processor(folder)
        config = read_json(saved.adapter / "adapter_config.json")
        if saved.is_base_given:
            with as_user_errors():
                read_adapter(saved.adapter, saved.base.open_weights())  # refuses a base that does not fit
        base = Path(saved.base_name)
        if saved.is_base_given or (base.is_absolute() and any(base.glob("*.safetensors"))):
            saved.check_base()  # PEFT itself would load any model at that path unchecked
            config["base_model_name_or_path"] = saved.base.name
        config.pop("revision", None)
        if commit := saved.base.commit if saved.is_base_given else saved.base_commit:
            config["revision"] = commit
        (folder / "adapter_config.json").write_bytes(json_bytes(config))
        shutil.copyfile(saved.adapter / "adapter_model.safetensors", folder / "adapter_model.safetensors")
        with suppress(UserError):
            make_portable(folder, saved.base.args)  # upgrades an adapter saved by an earlier release


def make_greedy(folder: Path) -> None:
    """Makes greedy decoding the default. transformers reads `do_sample`; servers read `temperature`."""
    file = folder / GENERATION_CONFIG
    ids = {key: value for key, value in read_json(file).items() if key.endswith("_token_id")}
    file.write_bytes(json_bytes(ids | {"do_sample": False, "temperature": 0.0}))


def update_json(file: Path, **changes: Any) -> None:
    write_atomically(file, json_bytes(read_json(file) | changes))
