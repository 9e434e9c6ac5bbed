"""`--verify`: compares the export, in the programs that will serve it, with the run's own model."""

import logging
from dataclasses import replace
from os.path import commonprefix
from pathlib import Path

import numpy as np

from finetune.console import printable, say
from finetune.data.batches import build_batch
from finetune.data.tokenize.shared import with_placeholders
from finetune.data.types import make_sample
from finetune.engine.sampler import Sampling
from finetune.errors import UserError
from finetune.export.programs import MAX_TOKENS, Served
from finetune.export.targets import Target
from finetune.export.training_rows import questions_for
from finetune.inference.prompts import PromptEncoder
from finetune.inference.session import Session
from finetune.tasks.replies import parse_calls

logger = logging.getLogger(__name__)

ROWS = 8
# Answers may diverge where two tokens' log-probabilities are this close. 16-bit rounding moves a logit less.
NEAR_TIE = 0.5


class Verification:
    """The `--verify` check. Created before the export is written, so a missing program is reported early."""

    def __init__(self, target: Target) -> None:
        saved = target.saved
        self.programs = target.programs()
        self.session = Session(saved, base="", compare=False, pp_degree=1, base_dtype="", settings={})
        self.tokenizer = target.tokenizer if target.has_fixed_date else replace(saved, date="").tokenizer()
        self.questions = questions_for(saved, target.tokenizer, ROWS, target.wording)

    def run(self, folder: Path) -> None:
        served = {}
        for name, ask in self.programs.items():  # before the run's model loads, to hold one model at a time
            logger.info(f"Asking {name}")
            try:
                served[name] = ask(folder, self.session, self.questions)
            except (UserError, OSError) as error:
                logger.warning(f"{name} fails: {error}")
        if served:
            encoder = PromptEncoder(self.tokenizer, "", [])
            self.prompts = [encoder.encode(question).tokens for question in self.questions]
            self.session.tokenizer.vision.add(self.tokenizer.vision.pictures_in(sum(self.prompts, [])))
            self.engine = self.session.load("tuned")
            self.answers = self.session.answer(self.engine, self.prompts, Sampling(MAX_TOKENS))
        passed = [name for name in served if self._agrees(name, served[name])]
        if failed := [name for name in self.programs if name not in passed]:
            raise UserError(f"The export is written, but fails --verify in {' and '.join(failed)}")

    def _agrees(self, name: str, served: list[Served]) -> bool:
        """Prints the counts, and warns of the first difference of each kind."""
        decode = self.tokenizer.decode
        differences: dict[str, list[list[str]]] = {"prompts": [], "answers": [], "calls": []}
        lengths = []  # of prompts with images, where they differ
        near_ties = with_calls = 0
        for prompt, answer, theirs in zip(self.prompts, self.answers, served, strict=True):
            plain = with_placeholders(prompt, self.tokenizer)
            if theirs.prompt is not None and theirs.prompt != plain:
                start = max(len(commonprefix([plain, theirs.prompt])) - 2, 0)
                windows = [tokens[start : start + 8] for tokens in (plain, theirs.prompt)]
                differences["prompts"].append([f"{tokens} {decode(tokens)!r}" for tokens in windows])
            if theirs.prompt is None and theirs.prompt_length != len(prompt):
                lengths.append(f"{theirs.prompt_length} tokens in place of {len(prompt)}")
            texts = [decode(answer.tokens), theirs.answer]
            # An answer that is cut off may end inside a character.
            if len({text.rstrip("\ufffd").strip() for text in texts}) > 1:
                if self._margin(prompt, answer.tokens, theirs) < NEAR_TIE:
                    near_ties += 1
                else:
                    differences["answers"].append([repr(text) for text in texts])
            calls = parse_calls(theirs.answer, decode(prompt))
            if calls and theirs.calls is not None:
                with_calls += 1
                if theirs.calls != calls:
                    differences["calls"].append([str(calls), str(theirs.calls)])

        rows = len(served)
        wrong_prompts, wrong_answers, wrong_calls = map(len, differences.values())
        shown = sum(theirs.prompt is not None for theirs in served)
        line = f"{name}: the same prompt tokens in {shown - wrong_prompts}/{shown} rows"
        line += f" (it shows none for {rows - shown} with images)" if shown < rows else ""
        line += f", the same answer in {rows - wrong_answers - near_ties}"
        line += f" (the answers diverge at a near tie in {near_ties})" if near_ties else ""
        say(line + (f", calls parsed in {with_calls - wrong_calls}/{with_calls}" if with_calls else ""))
        for kind, found in differences.items():
            if found:
                first = "  run:    {}\n  export: {}".format(*found[0])
                logger.warning(printable(f"The {kind} differ. The first:\n{first}"))
        if lengths:
            logger.warning(f"{name} lays out the images of {len(lengths)} rows otherwise: {lengths[0]}.")
        elif wrong_answers and not wrong_prompts:
            logger.warning("Rounding may be the cause. Export again with a wider --dtype or --quant.")
        return not any(differences.values())

    def _margin(self, prompt: list[int], ours: list[int], theirs: Served) -> float:
        """The log-probability by which the run's model prefers its own token, where the answers diverge."""
        stop = self.tokenizer.stop_ids[0]
        their_tokens = self._tokens_of(theirs.answer, ours) if theirs.tokens is None else theirs.tokens
        shared = len(commonprefix([ours, their_tokens]))
        if shared == MAX_TOKENS:
            return 0.0
        batches = []
        for answer in (their_tokens, ours):
            tokens = np.array(prompt + [*answer, stop][: shared + 1])
            sample = make_sample(tokens, [(len(tokens) - 1, len(tokens))])
            batches.append(build_batch([sample], share_prefixes=False))
        their_loss, our_loss = self.engine.score(batches)
        return their_loss - our_loss

    def _tokens_of(self, text: str, ours: list[int]) -> list[int]:
        """Guesses the tokens of Ollama's text: our tokens while they match, then the longest next token."""
        decode = self.tokenizer.decode
        shared = max(count for count in range(len(ours) + 1) if text.startswith(decode(ours[:count])))
        rest = text.removeprefix(decode(ours[:shared]))
        candidates = [self.tokenizer.token_id(rest[:size]) for size in range(min(len(rest), 32), 0, -1)]
        return ours[:shared] + [token for token in candidates if token is not None][:1]
