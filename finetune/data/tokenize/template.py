"""A tokenizer.json and a Jinja chat template."""

import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import date, datetime
from functools import cached_property
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import tokenizers

from finetune.data.tokenize.checks import (
    check_no_text_lost,
    check_nothing_dropped,
    dropped_from_prompt,
    shape_of,
)
from finetune.data.tokenize.jinja import (
    ASKS_FOR_NONE,
    USE_CHATML,
    ChatTemplate,
    for_template,
    how_to_switch_on,
    opens_thought,
    read_source,
    reply_separator,
    text_after,
    text_after_call,
    with_defaults,
    with_phi_tools,
)
from finetune.data.tokenize.replies import ReplyFinder, move_thoughts, needs_mistral_ids, probes
from finetune.data.tokenize.shared import (
    CONTROL_TEXT,
    RENUMBERED,
    any_of,
    fingerprint,
    holds_text,
    join_replies,
    keep_parts,
    with_mistral_call_ids,
)
from finetune.data.tokenize.vocabulary import Vocabulary, escape, samples_of
from finetune.data.types import (
    Conversation,
    Message,
    RowError,
    Sample,
    Tools,
    as_user_error,
    is_trained,
    make_sample,
)
from finetune.errors import UserError

logger = logging.getLogger(__name__)
NO_THOUGHT = "a reply without reasoning learns to close the prompt's <think> at once"


def load_template_tokenizer(
    folder: Path, choice: str, kwargs: dict[str, Any], day: str, split_tool_chats: bool
) -> "TemplateTokenizer":
    vocabulary = Vocabulary(folder)
    source = with_phi_tools(read_source(choice, folder, vocabulary.config))
    source = with_defaults(source, kwargs, origin=choice or str(folder))
    if choice == "chatml" and vocabulary.begin_ids:
        begin_token = vocabulary.backend.id_to_token(vocabulary.begin_ids[0])
        source = "{{ " + repr(begin_token) + " }}" + source
    try:
        now = datetime.fromisoformat(day or date.today().isoformat())
    except ValueError:
        raise UserError(f"The date for the chat template is {day!r}. Write it as YYYY-MM-DD.") from None
    return TemplateTokenizer(vocabulary, ChatTemplate(source, vocabulary.named_tokens, now), split_tool_chats)


class TemplateTokenizer:
    def __init__(self, vocabulary: Vocabulary, template: ChatTemplate, split_tool_chats: bool) -> None:
        self.vocabulary = vocabulary
        self.template = template
        self.split_tool_chats = split_tool_chats
        self.notices: list[str] = []
        end_token = self._settle_end_token()
        self.stops = list(dict.fromkeys([end_token, *vocabulary.stops]))
        self.stops += self._unlisted_end_of_calls()
        vocabulary.controls.update(self.stops)
        self.finder = ReplyFinder(self.template, self.stops)
        self._opens_thought = opens_thought(self.finder.header)
        self.reply_separator = reply_separator(self.template)
        self._checked_shapes: set[int] = set()
        self._warned_of: set[str] = set()

        self.stop_ids = [vocabulary.added_ids[text] for text in self.stops]
        self.vocab_size = max(vocabulary.backend.get_vocab().values()) + 1
        vocabulary.set_data_tokens(self._unused_by_template(vocabulary.data_tokens))

    @property
    def fingerprint(self) -> str:
        vocabulary, template = self.vocabulary, self.template
        return fingerprint(
            [tokenizers.__version__, jinja2.__version__],
            vocabulary.backend.to_str(),
            [sorted(vocabulary.named_tokens.items()), sorted(vocabulary.controls), self.stops],
            vocabulary.begin_ids,
            template.source,
            template.now.isoformat() if "strftime_now" in template.source else "",
            self.split_tool_chats,
        )

    def allow_in_data(self, ids: Sequence[int]) -> None:
        vocabulary = self.vocabulary
        texts = [text for text in sorted(vocabulary.controls) if vocabulary.added_ids.get(text) in ids]
        vocabulary.set_data_tokens(vocabulary.data_tokens + self._unused_by_template(texts))

    def _unused_by_template(self, texts: list[str]) -> list[str]:
        """A template may put a token together, as in `'<|' + role + '|>'`, so it is tried out too."""
        if not texts:
            return []

        written = [self.template.source, self.decode(self.vocabulary.begin_ids), *self.stops]
        for messages, tools in probes():
            with suppress(RowError):
                written.append(self.template.render(messages, tools, prompt=True))
        return [text for text in texts if not any(text in each for each in written)]

    def _settle_end_token(self) -> str:
        """The token that ends a reply. The model's own replaces one that the vocabulary lacks."""
        vocabulary = self.vocabulary
        template = self.template
        own = vocabulary.stops[0]
        if not template.source:
            return own
        footer = text_after(template, "assistant")
        for candidates in (vocabulary.stops, vocabulary.controls, vocabulary.added_ids):
            found = any_of(text for text in candidates if text.strip()).search(footer)
            if found:
                return found[0]
        missing = re.search(r"<[^<>\s]+>", footer)
        if missing and missing[0] in template.source:
            source = template.source.replace(missing[0], own)
            self.template = ChatTemplate(source, template.named_tokens, template.now)
            self.notices.append(
                f"The vocabulary has no {missing[0]}, so the chat template uses {own} instead."
            )
        else:
            self.notices.append(f"The chat template ends a reply with no token, so {own} is added to each.")
        return own

    def _unlisted_end_of_calls(self) -> list[str]:
        """gpt-oss and Gemma 4 end calls with a token of their own, which a model's files may not list."""
        stop = any_of(self.stops)
        ending = text_after_call(self.template).rstrip()
        if stop.search(ending) or not stop.search(text_after(self.template, "assistant")):
            return []
        return [text for text in sorted(self.vocabulary.controls) if ending.endswith(text)]

    @cached_property
    def _wants_thoughts_apart(self) -> bool:
        habits = self.finder.thought_habits
        if (
            "</think>" in self.vocabulary.controls
        ):  # escaped in a row's text, so the template would not see it
            return habits.doubles or habits.keeps_apart or not habits.keeps_inline
        return habits.doubles

    @cached_property
    def _needs_mistral_ids(self) -> bool:

        return needs_mistral_ids(self.template)

    def _prepare(self, messages: list[Message], tools: Tools, notes: set[str]) -> tuple[list[Message], Tools]:
        if not self.template.source:
            raise RowError(f"The model has no chat template. To use conversations, {USE_CHATML}.")
        if any(message.get("tool_calls") for message in messages) and self._needs_mistral_ids:
            renumbered = with_mistral_call_ids(messages)
            if renumbered is not messages:
                notes.add(RENUMBERED)
            messages = renumbered
        if any("</think>" in message["content"] for message in messages):
            messages = move_thoughts(messages, self._wants_thoughts_apart, notes)
        if (
            any(message["role"] == "tool" for message in messages)
            and "<tool_response>" in self.template.source
        ):
            from finetune.data.forms.tools import without_result_tags

            messages = [without_result_tags(message, notes) for message in messages]
        if self.reply_separator is not None:
            messages = join_replies(messages, self.reply_separator, notes)
        return self._escape([messages, tools], notes)

    def _escape(self, value: Any, notes: set[str]) -> Any:
        if not holds_text(value, self.vocabulary.control_text):
            return value

        notes.add(CONTROL_TEXT)
        return escape(value, self.vocabulary)

    def encode_conversation(self, conversation: Conversation, notes: set[str]) -> list[Sample]:
        messages, tools = self._prepare(conversation.messages, conversation.tools, notes)
        parts = self.finder.parts(messages, tools)
        shape = hash(shape_of(messages, tools))
        if shape not in self._checked_shapes:
            check_nothing_dropped(self.finder, messages, tools)
            if len(self._checked_shapes) < 100_000:
                self._checked_shapes.add(shape)
        check_no_text_lost(parts, messages, tools, notes)
        self._note_reasoning(messages, notes)
        samples = [sample for part in parts for sample in samples_of(part, self.vocabulary)]
        if len(samples) > 1:
            last_only = bool(tools) and not self.split_tool_chats
            samples = keep_parts(samples, last_only, notes)
        return samples

    def _note_reasoning(self, messages: list[Message], notes: set[str]) -> None:
        """Where a reply does not do as its prompt asks."""
        for reply in filter(is_trained, messages):
            if not reply.get("reasoning_content") and "</think>" not in reply["content"]:
                if self._opens_thought:
                    notes.add(NO_THOUGHT)
                continue

            mend = how_to_switch_on(self.template)
            if mend:
                notes.add(f"{ASKS_FOR_NONE}. {mend}")

    def encode_text(self, text: str, notes: set[str]) -> Sample:
        vocabulary = self.vocabulary
        begin = np.array(vocabulary.begin_ids, np.int32)
        body = vocabulary.encode(self._escape(text, notes))
        end = [vocabulary.added_ids[vocabulary.stops[0]]]
        tokens = np.concatenate([begin, body, end], dtype=np.int32)
        return make_sample(tokens, [(1, len(tokens))])

    def encode_prompt(self, messages: list[Message], tools: Tools | None = None) -> list[int]:
        try:
            messages, tools = self._prepare(messages, tools or [], set())
            prompt = self.template.render([for_template(message) for message in messages], tools, prompt=True)
            for field in dropped_from_prompt(self.template, messages, tools):
                if field not in self._warned_of:
                    self._warned_of.add(field)
                    logger.warning(f"The chat template drops {field}, so the model does not see that.")
            return self.vocabulary.encode(prompt).tolist()
        except RowError as error:
            raise as_user_error(error) from None

    def decode(self, ids: Sequence[int]) -> str:
        return self.vocabulary.backend.decode([int(i) for i in ids], skip_special_tokens=False)

    def token_id(self, text: str) -> int | None:
        index = self.vocabulary.backend.token_to_id(text)
        if index is not None:
            return index
        ids = self.vocabulary.encode_continuation(text)  # byte-level entries spell a space as another letter
        return int(ids[0]) if len(ids) == 1 and self.decode(ids.tolist()).strip() == text.strip() else None

    def save(self, folder: Path) -> None:
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        self.vocabulary.save(folder, self.stops)
        source = self.template.source
        own = self.vocabulary.stops[0]
        pin = f"{{% set eos_token = {own!r} %}}\n"  # the saved `eos_token` is the reply's end token
        if self.stops[0] != own and "eos_token" in source and not source.startswith(pin):
            source = pin + source
        if source:
            (folder / "chat_template.jinja").write_text(source, encoding="utf-8")
