"""The sampler beside `transformers.generate`, and vLLM on a card: `python -m benchmarks.sampling`.

Contenders take turns in one process. Each is made to write the same number of tokens for each prompt, and
learns an answer's length only when it ends, as it would from a stop token. Loading is not timed.
"""

import argparse
import random
import re
import tempfile
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, GenerationConfig, StoppingCriteriaList

from benchmarks import workloads
from benchmarks.measuring import hardware, table_head, table_line
from finetune.args import LoraArgs
from finetune.build.base_model import find_model
from finetune.engine.base import in_groups
from finetune.engine.own import OwnEngine
from finetune.engine.sampler import Answer, Sampling, answer_all
from finetune.ranks.group import get_device
from finetune.wrapped_model import load_model

COLUMNS = ["Case", "Contender", "Seconds", "New tokens/s", "Ratio", "Target"]
RANK = 16
VLLM_TARGET = 0.8
Tokens = list[list[int]]


class Case(NamedTuple):
    name: str
    prompts: int
    system_tokens: int
    own_tokens: tuple[int, int]  # the least and the most
    new_tokens: tuple[int, int]
    target: float  # at least, of our speed to transformers'
    samples: int = 1  # above 1, they are drawn at temperature 1, with an adapter apart
    needs_card: bool = False


CASES = [
    Case("Samples", 4, 0, (150, 150), (32, 32), target=3.5, samples=8),
    Case("System prompt", 32, 400, (10, 30), (24, 24), target=9),
    Case("Uneven answers", 256, 0, (10, 30), (5, 200), target=3),
    Case("Long answers", 256, 0, (100, 300), (100, 1000), target=10, needs_card=True),
]


def workload(case: Case, vocabulary: int) -> tuple[Tokens, list[int]]:
    """Prompts of random tokens, and the length of each one's answers."""
    draw = random.Random(0)
    system = draw.choices(range(vocabulary), k=case.system_tokens)
    own = [draw.choices(range(vocabulary), k=draw.randint(*case.own_tokens)) for _ in range(case.prompts)]
    return [system + tokens for tokens in own], [draw.randint(*case.new_tokens) for _ in own]


def ours(engine: OwnEngine, case: Case, prompts: Tokens, lengths: list[int]) -> Tokens:
    def end(answer: Answer) -> None:
        if len(answer.tokens) == lengths[answer.number]:
            answer.finish = "stop"

    sampling = Sampling(case.new_tokens[1], temperature=float(case.samples > 1), n=case.samples)
    return [answer.tokens for answer in answer_all(engine, prompts, [], sampling, end)]


def in_transformers(model: Any, batch_size: int, case: Case, prompts: Tokens, lengths: list[int]) -> Tokens:
    drawing = (
        {"do_sample": True, "top_k": 0, "num_return_sequences": case.samples} if case.samples > 1 else {}
    )
    config = GenerationConfig(max_new_tokens=case.new_tokens[1], pad_token_id=0, **drawing)
    tensor = partial(torch.tensor, device=model.device)
    answers = []
    for batch in in_groups(zip(prompts, lengths, strict=True), batch_size):
        width = max(len(prompt) for prompt, _ in batch)
        ends = tensor([width + length for _, length in batch]).repeat_interleave(case.samples)
        output = model.generate(
            input_ids=tensor([[0] * (width - len(prompt)) + prompt for prompt, _ in batch]),
            attention_mask=tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt, _ in batch]),
            generation_config=config,
            stopping_criteria=StoppingCriteriaList([lambda ids, _, ends=ends, **__: ids.size(1) >= ends]),
        )
        answers += [row[width:end] for row, end in zip(output.tolist(), ends.tolist(), strict=True)]
    return answers


def in_vllm(llm: Any, case: Case, prompts: Tokens, lengths: list[int]) -> Tokens:
    from vllm import SamplingParams

    llm.reset_prefix_cache()
    options = [
        SamplingParams(temperature=0, max_tokens=n, ignore_eos=True, detokenize=False) for n in lengths
    ]
    results = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], options, use_tqdm=False)
    return [list(result.outputs[0].token_ids) for result in results]


def contenders(case: Case, folder: Path, batch_sizes: list[int]) -> dict[str, Callable[..., Tokens]]:
    device = get_device()
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    model = load_model(folder, LoraArgs(enable=case.samples > 1, rank=RANK), False, dtype)
    theirs = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device)
    theirs.generation_config = GenerationConfig()  # without its stop token
    name = "transformers"
    if case.samples > 1:
        theirs = get_peft_model(theirs, LoraConfig(r=RANK, target_modules="all-linear")).eval()
        name = "transformers + PEFT"

    found: dict[str, Callable[..., Tokens]] = {}
    for size in sorted({min(size, case.prompts) for size in batch_sizes}):
        found[f"{name}, batches of {size * case.samples}"] = partial(in_transformers, theirs, size)
    if case.needs_card and device.type == "cuda" and find_spec("vllm"):
        from vllm import LLM

        llm = LLM(str(folder), skip_tokenizer_init=True, max_model_len=2048, gpu_memory_utilization=0.4)
        found["vLLM"] = partial(in_vllm, llm)
    return found | {"ours": partial(ours, OwnEngine(model, None, device, dtype))}


def measure(case: Case, folder: Path, batch_sizes: list[int], rounds: int) -> None:
    runners = contenders(case, folder, batch_sizes)
    prompts, lengths = workload(case, find_model(folder).args.vocab_size)
    seconds = dict.fromkeys(runners, float("inf"))
    answers = {}
    for run in runners.values():
        run(case, prompts[:2], [2, 2])  # warms up
    for _ in range(rounds):
        for name, run in runners.items():
            began = time.perf_counter()
            answers[name] = run(case, prompts, lengths)
            seconds[name] = min(seconds[name], time.perf_counter() - began)
            assert list(map(len, answers[name][:: case.samples])) == lengths, name

    peer = min((name for name in runners if name.startswith("transformers")), key=seconds.__getitem__)
    for name, taken in seconds.items():
        ratio, verdict = seconds[peer] / taken, ""
        if name == "ours":
            verdict = f"{case.target}: {'met' if ratio >= case.target else 'MISSED'}"
            if "vLLM" in seconds:
                verdict += f"; {seconds['vLLM'] / taken:.2f} of vLLM, against {VLLM_TARGET}"
            if case.samples == 1:
                equal = sum(a == b for a, b in zip(answers[name], answers[peer], strict=True))
                verdict += f"; {equal} of {case.prompts} answers equal transformers'"
        speed = case.samples * sum(lengths) / taken
        print(
            table_line([case.name, name, f"{taken:.1f}", f"{speed:,.0f}", f"{ratio:.2f}", verdict]),
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", default="", help="a regular expression for the cases to run")
    parser.add_argument("--batch_sizes", type=int, nargs="+", default=[64, 256], help="for transformers")
    parser.add_argument("--rounds", type=int, default=1, help="the fastest round counts")
    parser.add_argument("--rehearse", action="store_true", help="every case, on a toy model and 4 prompts")
    options = parser.parse_args()

    print(f"{hardware()}\n\n{table_head(COLUMNS)}")
    for case in CASES:
        can_run = options.rehearse or torch.cuda.is_available() or not case.needs_card
        if not (can_run and re.search(options.cases, case.name)):
            continue
        with tempfile.TemporaryDirectory() as place:
            shape = workloads.QWEN3_0_6B
            if options.rehearse:
                shape = workloads.with_fewest_layers(shape) | workloads.TINY
                case = case._replace(prompts=4, new_tokens=(5, 20))
            is_random = options.rehearse or case.needs_card
            model = (
                workloads.write_random_model(Path(place) / "model", shape) if is_random else workloads.SMOLLM2
            )
            measure(case, find_model(model).folder, options.batch_sizes, options.rounds)


if __name__ == "__main__":
    main()
