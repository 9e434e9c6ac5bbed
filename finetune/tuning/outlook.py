"""What `init` says of the run that it has planned: warnings, its memory and its time."""

from finetune.args import TrainArgs
from finetune.data.findings import count_of
from finetune.data.loader import plan_run
from finetune.data.prompts import answers_otherwise
from finetune.data.run_length import length_warnings
from finetune.language.inputs import Inputs
from finetune.tuning.machine import describe_time, memory_on, planned_degrees, require_memory


def outlook(args: TrainArgs, inputs: Inputs, gpu_gib: float) -> list[str]:
    datasets, shape = inputs.datasets, inputs.model_source.args
    plan = plan_run(args, datasets.train)
    degrees = planned_degrees(args)
    require_memory(gpu_gib, args, shape, degrees)
    memory, available = memory_on(gpu_gib, args, shape, degrees)
    lines = [*inputs.notices, *length_warnings(args, datasets.train, plan)]
    rows = int(answers_otherwise(datasets.train).sum())
    if rows and not args.preference.loss:  # pairs often share a prompt
        lines.append(
            f"{count_of(rows, 'row')} answer an earlier prompt otherwise. `finetune check` shows where."
        )
    passes = 1.0
    if not shape.is_fallback:
        memory_plan, explanation = memory.choose(available)
        lines.append(explanation)
        passes = 1.4 if memory_plan.recomputes else 1.0
    if args.preference.loss in ("dpo", "ipo"):
        passes += 0.5 / max(args.epochs or 1, 1)  # the reference's
    scores = 1 + (plan.total_steps / args.eval_freq if args.eval_freq else 1)
    scored_tokens = scores * sum(int(source.sizes.sum()) for source in datasets.eval)
    passes += scored_tokens / (plan.total_steps * plan.packs_per_step * args.seq_len) / 2  # forward only
    return [*lines, describe_time(gpu_gib, memory, datasets.train, plan, passes)]
