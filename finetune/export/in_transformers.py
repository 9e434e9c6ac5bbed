"""An export in transformers, or in PEFT, loaded as the manual says."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils.quantization_config import Mxfp4Config

from finetune.data.tokenize.jinja import for_template
from finetune.errors import UserError, in_brief
from finetune.export.examples import MAX_TOKENS, Question, Served
from finetune.files import read_json
from finetune.inference.session import Session
from finetune.ranks.group import get_device


@contextmanager
def in_transformers(folder: Path, session: Session) -> Iterator[Callable[[Question], Served]]:
    def ask(question: Question) -> Served:
        if isinstance(question, str):
            prompt = tokenizer(question)["input_ids"]
        else:
            messages = [for_template(message) for message in question.messages]
            options = {"tools": question.tools or None, "add_generation_prompt": True, "return_dict": True}
            prompt = tokenizer.apply_chat_template(messages, **options)["input_ids"]
        inputs = torch.tensor([prompt], device=get_device())
        greedy = {"do_sample": False, "repetition_penalty": 1.0, "max_new_tokens": MAX_TOKENS}
        output = model.generate(input_ids=inputs, attention_mask=torch.ones_like(inputs), **greedy)
        answer = output[0, len(prompt) :].tolist()
        if answer[-1] in session.tokenizer.stop_ids:
            answer.pop()
        return Served(prompt, session.tokenizer.decode(answer), tokens=answer)

    try:
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder)
        model = _load(folder, session).to(get_device()).eval()
        yield ask
    except Exception as error:  # another library's, of any kind
        raise UserError(in_brief(error)) from error
    model = None  # `ask` outlives this, and the run's own model needs the room


def _load(folder: Path, session: Session) -> Any:
    auto = (
        transformers.AutoModelForImageTextToText
        if session.args.wrapper
        else transformers.AutoModelForCausalLM
    )
    adapter = read_json(folder / "adapter_config.json")
    if not adapter:
        # In another 16-bit dtype than its own, it would be rounded again.
        return auto.from_pretrained(folder, dtype=torch.float32 if session.dtype == torch.float32 else "auto")
    import peft

    base = adapter["base_model_name_or_path"]
    options = {"revision": adapter.get("revision"), "dtype": session.dtype}
    quantisation = getattr(
        transformers.AutoConfig.from_pretrained(base, **options), "quantization_config", {}
    )
    if quantisation.get("quant_method") == "mxfp4":
        options["quantization_config"] = Mxfp4Config(dequantize=True)
    model = auto.from_pretrained(base, **options)
    if (folder / "generation_config.json").is_file():  # it has the trained stop tokens
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    return peft.PeftModel.from_pretrained(model, folder)
