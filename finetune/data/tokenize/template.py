"""The tokenizer for a tokenizer.json and a Jinja chat template."""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from datetime import date, datetime
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import tokenizers

from finetune.data.tokenize import checks, shared
from finetune.data.tokenize.jinja import (
    MARK,
    TEMPLATE_FILE,
    USE_CHATML,
    ChatTemplate,
    read_template,
    tool_chat,
)
from finetune.data.tokenize.reasoning import has_reasoning, opens_thought
from finetune.data.tokenize.replies import ReplyFinder, history_probes
from finetune.data.tokenize.vocabulary import Vocabulary
from finetune.data.types import (
    Coded,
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
from finetune.vision.markers import Vision

logger = logging.getLogger(__name__)

ASKS_FOR_NONE = "reasoning is trained after a prompt which asks for none"
NO_THOUGHT = "a reply without reasoning learns to close the prompt's <think> at once"
RESULT_TAGS = "a tool result's own <tool_response> tags are left to the chat template"
TAGGED_RESULT = re.compile(r"<tool_response>(.*)</tool_response>", re.DOTALL)


class TemplateTokenizer:
    def __init__(
        self,
        folder: Path,
        choice: str,
        kwargs: dict[str, Any] | None,
        day: str,
        split_tool_chats: bool,
        vision: Vision,
    ) -> None:
        self.vision = vision
        self.vocabulary = vocabulary = Vocabulary(folder)
        self.vocab_size = max(vocabulary.backend.get_vocab().values()) + 1
        self.split_tool_chats = split_tool_chats
        self.notices: list[str] = []
        self._checked_shapes: set[int] = set()
        self._warned_of: set[str] = set()

        source = read_template(choice, folder, vocabulary.config, kwargs or {})
        if choice == "chatml" and vocabulary.begin_ids:
            source = "{{ " + repr(vocabulary.backend.id_to_token(vocabulary.begin_ids[0])) + " }}" + source
        try:
            now = datetime.fromisoformat(day or date.today().isoformat())
        except ValueError:
            raise UserError(f"The date for the chat template is {day!r}. Write it as YYYY-MM-DD.") from None
        self.template = ChatTemplate(source, vocabulary.named_tokens, now, vision).taking_text()
        self.can_chat = bool(source)

        self.stops = list(dict.fromkeys([self._choose_end_token(), *vocabulary.stops]))
        self.stops += self._unlisted_end_of_calls()
        self.stop_ids = [vocabulary.added_ids[text] for text in self.stops]
        self.finder = ReplyFinder(self.template, self.stops)
        vocabulary.controls.update(self.stops)
        vocabulary.set_data_tokens(self._unused_by_template(vocabulary.data_tokens))

    def _choose_end_token(self) -> str:
        """The token that ends a reply. If the vocabulary lacks the template's, the model's EOS is used."""
        vocabulary = self.vocabulary
        footer = self.template.footer()
        for candidates in (vocabulary.stops, vocabulary.controls, vocabulary.added_ids):
            if found := shared.any_of(filter(str.strip, candidates)).search(footer):
                return found[0]
        own = vocabulary.stops[0]
        tag = re.search(r"<[^<>\s]+>", footer)
        if tag and tag[0] in self.template.source:
            self.template = replace(self.template, source=self.template.source.replace(tag[0], own))
            self.notices.append(f"The vocabulary has no {tag[0]}, so the chat template uses {own} instead.")
        elif self.can_chat:
            self.notices.append(f"The chat template ends a reply with no token, so {own} is added to each.")
        return own

    def _unlisted_end_of_calls(self) -> list[str]:
        """Extra stop tokens: gpt-oss and Gemma 4 end tool calls with one that their files may not list."""
        stop = shared.any_of(self.stops)
        ending = self.template.try_render(tool_chat(argument=MARK)[:2], []).partition(MARK)[2].rstrip()
        if stop.search(ending) or not stop.search(self.template.footer()):
            return []
        return [text for text in sorted(self.vocabulary.controls) if ending.endswith(text)]

    def _unused_by_template(self, tokens: list[str]) -> list[str]:
        """The `tokens` that the template never writes. It is rendered too, as it may build `'<|' + role`."""
        if not tokens:
            return []
        written = [self.template.source, self.decode(self.vocabulary.begin_ids), *self.stops]
        written += [self.template.try_render(*probe, prompt=True) for probe in history_probes()]
        return [token for token in tokens if not any(token in text for text in written)]

    def allow_in_data(self, ids: Sequence[int]) -> None:
        vocabulary = self.vocabulary
        tokens = [text for text in sorted(vocabulary.controls) if vocabulary.added_ids.get(text) in ids]
        vocabulary.set_data_tokens(vocabulary.data_tokens + self._unused_by_template(tokens))

    @property
    def fingerprint(self) -> str:
        vocabulary, template = self.vocabulary, self.template
        return shared.fingerprint(
            [tokenizers.__version__, jinja2.__version__],
            vocabulary.backend.to_str(),
            [sorted(vocabulary.named_tokens.items()), sorted(vocabulary.controls), self.stops],
            vocabulary.begin_ids,
            template.source,
            template.now.isoformat() if "strftime_now" in template.source else "",
            self.split_tool_chats,
            self.vision.fingerprint,
        )

    def _prepare(self, messages: list[Message], tools: Tools, notes: set[str]) -> tuple[list[Message], Tools]:
        """Repairs what the template would refuse or write twice, and escapes control-token text."""
        template = self.template
        with shared.image_refusals():
            self.vision.add(shared.pictures_of(messages))
        if not self.can_chat:
            cause = f"The model has no chat template. To use conversations, {USE_CHATML}."
            raise RowError(Coded(cause, "needs_other_template"))
        if any(message.get("tool_calls") for message in messages) and template.needs_mistral_ids:
            messages = shared.with_mistral_call_ids(messages, notes)
        if any("</think>" in message["content"] for message in messages):
            is_escaped = "</think>" in self.vocabulary.controls
            messages = [self.finder.reasoning.move_apart(message, is_escaped, notes) for message in messages]
        if any(message["role"] == "tool" for message in messages) and "<tool_response>" in template.source:
            messages = [_without_result_tags(message, notes) for message in messages]
        if template.reply_separator is not None:
            messages = shared.join_replies(messages, template.reply_separator, notes)
        return self.vocabulary.escape([messages, tools], notes)

    def encode_conversation(self, conversation: Conversation, notes: set[str]) -> list[Sample]:
        messages, tools = self._prepare(conversation.messages, conversation.tools, notes)
        parts = self.finder.parts(messages, tools)
        shape = hash(checks.shape_of(messages, tools))
        if shape not in self._checked_shapes:
            checks.check_no_field_dropped(self.finder, messages, tools)
            if len(self._checked_shapes) < 100_000:
                self._checked_shapes.add(shape)
        checks.check_no_text_lost(parts, messages, tools, notes)
        for reasons in map(has_reasoning, filter(is_trained, messages)):
            if reasons and self.template.how_to_reason:
                notes.add(Coded(f"{ASKS_FOR_NONE}. {self.template.how_to_reason}", "unasked_reasoning"))
            elif not reasons and opens_thought(self.template.header):
                notes.add(NO_THOUGHT)
        samples = [
            Sample(shared.with_image_ids(tokens, messages, self), trained)
            for part in parts
            for tokens, trained in self.vocabulary.samples_of(part)
        ]
        return shared.samples_to_keep(samples, bool(tools) and not self.split_tool_chats, notes)

    def encode_text(self, text: str, notes: set[str]) -> Sample:
        vocabulary = self.vocabulary
        begin = np.array(vocabulary.begin_ids, np.int32)
        body = vocabulary.encode(vocabulary.escape(text, notes))
        tokens = np.concatenate([begin, body, [vocabulary.added_ids[vocabulary.stops[0]]]], dtype=np.int32)
        return make_sample(tokens, [(1, len(tokens))])

    def encode_prompt(self, messages: list[Message], tools: Tools | None = None) -> list[int]:
        try:
            messages, tools = self._prepare(messages, tools or [], set())
            prompt = self.template.render(messages, tools, prompt=True)
            for field in checks.dropped_from_prompt(self.template, messages, tools):
                if field not in self._warned_of:
                    self._warned_of.add(field)
                    logger.warning(f"The chat template drops {field}, so the model does not see that.")
            return shared.with_image_ids(self.vocabulary.encode(prompt), messages, self).tolist()
        except RowError as error:
            raise as_user_error(error) from None

    def decode(self, ids: Sequence[int], special: bool = True) -> str:
        return self.vocabulary.backend.decode(
            shared.with_placeholders(ids, self), skip_special_tokens=not special
        )

    def token_id(self, text: str) -> int | None:
        index = self.vocabulary.backend.token_to_id(text)
        if index is not None:
            return index
        ids = self.vocabulary.encode_continuation(text)  # byte-level vocabularies spell a space as `Ġ`
        return int(ids[0]) if len(ids) == 1 and self.decode(ids.tolist()).strip() == text.strip() else None

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.vocabulary.save(folder, self.stops)
        self.vision.save(folder)
        source = self.template.source
        own = self.vocabulary.stops[0]
        # The saved `eos_token` is the token that ends a reply, but the template must still get the model's.
        pin = f"{{% set eos_token = {own!r} %}}\n"
        if self.stops[0] != own and "eos_token" in source and not source.startswith(pin):
            source = pin + source
        if source:
            (folder / TEMPLATE_FILE).write_text(source, encoding="utf-8")


def _without_result_tags(message: Message, notes: set[str]) -> Message:
    """Strips a result's outer <tool_response> tags, which the template adds. Tags between results stay."""
    tagged = message["role"] == "tool" and TAGGED_RESULT.fullmatch(message["content"].strip())
    if not tagged:
        return message
    notes.add(RESULT_TAGS)
    return message | {"content": tagged[1].strip("\n")}
