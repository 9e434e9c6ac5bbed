"""Each model's loss on held-out data, and its marked answers. The results are what `eval --out` holds."""

import logging
import math
from typing import Any

from finetune.data.order import Packer
from finetune.data.source import Source
from finetune.data.tokenize.tokenizer import Tokenizer
from finetune.data.tree import build_batch
from finetune.errors import SharedError
from finetune.inference.held_out import Question
from finetune.inference.runner import Runner, in_groups
from finetune.inference.sampling import Sampling
from finetune.inference.scoring import count_marks, kind_of, mark
from finetune.inference.session import Session
from finetune.inference.unread_formats import has_unread_reasoning, sign_of_unread_calls
from finetune.ranks.distributed import together

logger = logging.getLogger(__name__)


def score_models(
    session: Session, sources: list[Source], questions: list[Question], sampling: Sampling
) -> tuple[dict[str, dict[str, Any]], list[dict[str, Any]]]:
    """Gives each model's scores by its name, and a row for each question with every model's answer."""
    longest = max(int(source.sizes.max(initial=0)) for source in sources)
    too_long = session.args.why_too_long(longest)
    if too_long:
        raise SharedError(f"A sample has {longest} tokens, {too_long}. Lower --seq_len")
    if session.args.is_fallback:
        from finetune.fallback.settings import require_positions

        with together():
            require_positions(session.args, sources)
    decode = session.tokenizer.decode
    replies = [decode(question.reply) for question in questions]
    rows: list[dict[str, Any]] = [
        {"source": question.source, "line": question.line, "expected": reply}
        for question, reply in zip(questions, replies, strict=True)
    ]
    kinds = _kinds_of(replies, session.tokenizer) if questions else []
    scores: dict[str, dict[str, Any]] = {}
    for name in session.names:
        runner = session.load(name)
        with session.explain_out_of_memory("lower --seq_len"):
            loss = _mean_loss(runner, sources, session.saved.settings.seq_len)
        scores[name] = {"loss": loss, "perplexity": math.exp(min(loss, 700))}
        if questions:
            answers = session.answer(runner, [question.prompt for question in questions], sampling)
            for row, question, answer in zip(rows, questions, answers, strict=True):
                prompt = decode(question.prompt)
                row[name] = mark(decode(answer.tokens), answer.finish, row["expected"], prompt)
            scores[name] |= count_marks([row[name] for row in rows], kinds)
        del runner  # one model is in memory at a time
    return scores, rows


def _kinds_of(replies: list[str], tokenizer: Tokenizer) -> list[str]:
    """Also warns where an answer could be right and still be marked wrong."""
    unread_sign = sign_of_unread_calls(tokenizer)
    kinds = [kind_of(reply, unread_sign) for reply in replies]
    if "exact_calls" in kinds:
        logger.warning(
            f"The tool calls in {kinds.count('exact_calls')} of the replies cannot be read. They are "
            "compared as text, so calls that differ only in order or spacing count as wrong."
        )
    if has_unread_reasoning(tokenizer):
        logger.warning("This model's reasoning cannot be told from its answer, so it is compared too.")
    return kinds


def _mean_loss(runner: Runner, sources: list[Source], seq_len: int) -> float:
    packs = runner.own_share(Packer(sources, seq_len, seed=None, epochs=1))
    own_losses = []
    for group in in_groups(packs, runner.stages):
        samples = [[sources[source].sample(index) for source, index in pack] for pack in group]
        own_losses += runner.losses([build_batch(each, share_prefixes=True) for each in samples])
    losses = runner.gather(own_losses)
    if not all(math.isfinite(loss) for loss in losses):
        raise SharedError("The loss is not finite. Try --param_dtype float32, or another checkpoint")
    return sum(losses) / sum(int(source.targets.sum()) for source in sources)
