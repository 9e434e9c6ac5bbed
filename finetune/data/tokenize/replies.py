"""Finds the replies in a template's text, by comparing its renderings."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from os.path import commonprefix
from typing import NamedTuple

from finetune.data.tokenize.jinja import (
    MARK,
    PROBE_TOOL,
    USE_CHATML,
    ChatTemplate,
    advice_on_reasoning,
    for_template,
    opens_thought,
    render_probe,
    text_after,
)
from finetune.data.tokenize.shared import any_of, check_split_size
from finetune.data.tokenize.vocabulary import Part
from finetune.data.types import Message, RowError, Tools, is_trained

# --- Reasoning in a reply's `<think>` tags, and reasoning for which a template leaves an empty thought.

MOVED = "reasoning in `<think>` tags moved to where the chat template wants it"
TAGS_IN_ANSWER = "`</think>` inside an answer is trained as it is: reasoning must open the reply"
INLINE = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)
# What a model writes when its prompt has opened the thought. A tag within a line may be a mere mention.
UNOPENED = re.compile(r"((?:(?!</?think>).)*)\n</think>\s*", re.DOTALL)
EMPTY_THOUGHT = re.compile(r"(\s*<think>\n?)?\s*</think>")


def split_thought(reply: Message) -> tuple[str, str]:
    """Its reasoning, from either place, and its answer."""
    content = reply["content"]
    apart = reply.get("reasoning_content", "")
    inline = "</think>" in content and (INLINE.match(content) or UNOPENED.match(content))
    if not inline:
        return apart, content
    thoughts = dict.fromkeys([apart.strip(), inline[1].strip()])  # some exports have it in both
    return "\n".join(filter(None, thoughts)), content[inline.end() :]


class ReasoningBehaviour(NamedTuple):
    """What a template does with the reasoning of a last reply."""

    keeps_apart: bool  # given as `reasoning_content`
    keeps_inline: bool  # given in `<think>` tags
    doubles: bool  # it writes a thought itself, and takes a reply's tags for a part of the answer


def habits_of(template: ChatTemplate) -> ReasoningBehaviour:
    apart = for_template({"role": "assistant", "content": "Yes", "reasoning_content": MARK})
    inline = {"role": "assistant", "content": f"<think>\n{MARK}\n</think>\n\nYes"}
    # Only what follows the question counts: SmolLM3's system prompt mentions the tags.
    question = {"role": "user", "content": "Question" + MARK}
    written_apart = render_probe(template, [question, apart]).partition(MARK)[2]
    written_inline = render_probe(template, [question, inline]).partition(MARK)[2]
    writes_thoughts = MARK in written_apart or "</think>" in written_apart
    return ReasoningBehaviour(
        keeps_apart=MARK in written_apart,
        keeps_inline=MARK in written_inline or not written_inline,
        doubles=writes_thoughts and written_inline.count("</think>") > written_apart.count("</think>"),
    )


def move_thoughts(messages: list[Message], wanted_apart: bool, notes: set[str]) -> list[Message]:
    """A reply with reasoning in both places would get two thoughts from any template."""
    moved = []
    for message in messages:
        if message["role"] == "assistant" and (wanted_apart or message.get("reasoning_content")):
            thought, answer = split_thought(message)
            if answer != message["content"]:
                notes.add(MOVED)
                message = message | {"content": answer}
                if thought:
                    message["reasoning_content"] = thought
            if "</think>" in answer:
                notes.add(TAGS_IN_ANSWER)
        moved.append(message)
    return moved


def with_thought(prompt: str, reply: str, thought: str, habits: ReasoningBehaviour) -> str:
    """Puts reasoning into the text of a reply, where the template has left it out."""
    empty = EMPTY_THOUGHT.match(reply)
    if empty and empty[1]:
        return empty[1] + thought + reply[empty.end(1) :]
    if empty and opens_thought(prompt):
        return thought + reply
    cuts_thoughts = not (habits.keeps_apart or habits.keeps_inline)  # so its model writes them in tags
    if cuts_thoughts and not prompt.rstrip().endswith(("</think>", "</think")):  # RWKV's omits the `>`
        return f"<think>\n{thought}\n</think>\n\n{reply}"
    return reply


# --- Finds a reply whose template does not write the serving prompt before it.

GEMMA_OPENS = "<|channel>thought\n"
GEMMA_CLOSES = "<channel|>"
COHERE_EMPTY = "<|START_THINKING|><|END_THINKING|>"
THOUGHT_TAGS = any_of(["<think>", "</think>", GEMMA_OPENS, GEMMA_CLOSES, COHERE_EMPTY])
WORD = re.compile(r"<[^<>\s]+>|\w+|\S")  # whole tags, since `<think>` and `</think>` share nothing


def realigned_reply(template: ChatTemplate, messages: list[Message], tools: Tools, unwanted: str) -> str:
    """For a reply that changes the text before it: compare only what follows the previous message.

    `unwanted` is a header that may stand before the reply, though its prompt has none.
    """
    *history, reply = messages
    previous = history[-1]
    history = _with_marked_end(history)
    _, in_prompt, header = template.render(history, tools, prompt=True).rpartition(MARK)
    _, in_whole, rest = template.render([*history, reply], tools).rpartition(MARK)
    if not (in_prompt and in_whole):
        raise RowError(
            f"The chat template drops the message before a reply. To keep it, {USE_CHATML}.",
            f"a {previous['role']} message",
        )
    only_in_prompt, rest = _after_shared_words(header, rest)
    if THOUGHT_TAGS.sub("", only_in_prompt).strip():
        plain = {"role": "assistant", "content": MARK}
        plain_header = template.render([*history, plain], tools).rpartition(MARK)[0].rpartition(MARK)[2]
        rest = _without_own_header(rest, header, plain_header)
    rest = rest.removeprefix(unwanted)
    if opens_thought(header):
        closing = "\n</think>\n\n" if header.endswith("\n") else "</think>"
        return rest if "</think>" in rest else closing + rest
    if header.endswith(GEMMA_OPENS):  # after a tool's result, with thinking on
        return rest.removeprefix(GEMMA_OPENS) if GEMMA_CLOSES in rest else GEMMA_CLOSES + rest
    has_reasoning = reply.get("reasoning_content") or "</think>" in reply["content"]
    if only_in_prompt.strip() and has_reasoning:
        raise RowError(
            "The reply has reasoning, but the chat template's prompt rules it out. "
            f"{advice_on_reasoning(template)}, remove it from the row, or {USE_CHATML}.",
            f"the prompt ends with {header[-60:]!r}",
        )
    return rest


def _after_shared_words(header: str, text: str) -> tuple[str, str]:
    """What is left of each after their common start. The white space between its words may differ."""
    ends = 0, 0
    for ours, theirs in zip(WORD.finditer(header), WORD.finditer(text), strict=False):
        if ours[0] != theirs[0]:
            break
        ends = ours.end(), theirs.end()
    header = header[ends[0] :]
    text = text[ends[1] :]
    shared = len(commonprefix([_leading_space(header), _leading_space(text)]))
    return header[shared:], text[shared:]


def _leading_space(text: str) -> str:
    return text[: len(text) - len(text.lstrip())]


def _without_own_header(rest: str, header: str, plain_header: str) -> str:
    """The prompt has words that the reply's header lacks. That header must still end as the prompt does."""
    _, own = _after_shared_words(header, plain_header)
    own = THOUGHT_TAGS.split(own)[0]
    words = WORD.findall(own)
    if not words:
        return rest
    ends_alike = WORD.findall(THOUGHT_TAGS.sub("", header))[-1] == words[-1]
    if not (ends_alike and rest.startswith(own.rstrip())):
        raise RowError(
            "The chat template writes one header in its prompt and another before a reply, so the reply's "
            f"start is unclear. Make them the same, or {USE_CHATML}.",
            f"{header[-60:]!r} and {plain_header[-60:]!r}",
        )
    return _after_shared_words(own, rest)[1]


def _with_marked_end(history: list[Message]) -> list[Message]:
    """Marks the last message, and the text beside the calls that it answers: Gemma 4 writes that later."""
    marked = list(history)
    last = len(history) - 1
    for index in range(last, -1, -1):
        message = history[index]
        if index == last or (message.get("tool_calls") and message["content"].strip()):
            marked[index] = message | {"content": message["content"] + MARK}
        if message["role"] != "tool":
            break
    return marked


# --- Conversations that show how a template treats tools, and a history that grows.


def tool_probe(call_id: str) -> tuple[list[Message], Tools]:
    call = {"id": call_id, "type": "function", "function": {"name": "f", "arguments": {"x": "1"}}}
    messages: list[Message] = [
        {"role": "user", "content": "Ask"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "Result", "tool_call_id": call_id},
        {"role": "assistant", "content": "Answer"},
    ]
    return messages, [PROBE_TOOL]


def needs_mistral_ids(template: ChatTemplate) -> bool:
    return _accepts_call_id(template, "call00001") and not _accepts_call_id(template, "1")


def _accepts_call_id(template: ChatTemplate, call_id: str) -> bool:
    try:
        template.render(*tool_probe(call_id))
    except RowError:
        return False
    return True


def probes() -> list[tuple[list[Message], Tools]]:
    """Conversations with each thing that a template is known to move or drop as a chat goes on."""
    (user, call, result, reply), tools = tool_probe("call00001")
    system = {"role": "system", "content": "Rules"}
    thought = {"reasoning_content": "Hmm", "thinking": "Hmm"}
    inline = reply | {"content": "<think>\nHmm\n</think>\n\nAnswer"}
    padded = reply | {"content": "\n Answer \n"}
    return [
        ([user, reply, user, padded, user, reply], []),
        ([system, user, reply, user, reply], []),
        ([user, reply, system, user, reply], []),
        ([user, reply, reply, user, reply], []),
        ([user, reply | thought, user, reply | thought], []),
        ([user, inline, user, inline], []),
        ([user, reply, user, reply], tools),
        ([user, call, result, reply, user, call], tools),
        ([user, call | {"content": "Wait"}, result, reply, user, reply], tools),
        ([user, call | thought, result, reply | thought, user, reply], tools),
    ]


# --- A conversation with several trained replies. They share a sequence wherever the template lets them.


@dataclass
class SeveralReplies:
    template: ChatTemplate
    header: str  # stands before each reply
    stop: re.Pattern[str]  # ends each reply
    last_turn: Callable[[list[Message], Tools], tuple[str, str]]  # the last message's prompt, and its text

    def parts(self, messages: list[Message], tools: Tools, trained: list[int]) -> list[Part]:
        part = self._in_one_render(messages, tools, trained) if self._only_appends else None
        if part:
            # The probes cannot foresee everything. The first reply is the cheapest one to confirm.
            prompt, reply = self.last_turn(messages[: trained[0] + 1], tools)
            if part.text.startswith(prompt + reply) and part.replies[0][0] == len(prompt):
                return [part]
        return self._turn_by_turn(messages, tools, trained)

    def _turn_by_turn(self, messages: list[Message], tools: Tools, trained: list[int]) -> list[Part]:
        """The definition: two renders for each reply, which joins a later part that begins with it."""
        parts: list[Part] = []
        for index in reversed(trained):
            check_split_size(len(trained), sum(len(part.text) for part in parts))
            prompt, reply = self.last_turn(messages[: index + 1], tools)
            text = prompt + reply
            home = next((part for part in parts if part.text.startswith(text)), None)
            if home is None:
                home = Part(text, [], [])
                parts.append(home)
            home.replies.insert(0, (len(prompt), len(text)))
            home.indices.insert(0, index)
        return parts[::-1]

    def _in_one_render(self, messages: list[Message], tools: Tools, trained: list[int]) -> Part | None:
        """The shortcut for templates that only append: a reply runs from a header to a stop token."""
        text = self.template.render(messages, tools)
        indices = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
        starts = [found.end() for found in re.finditer(re.escape(self.header), text)]
        if len(starts) != len(indices):
            return None
        limits = [*starts[1:], len(text)]
        bounds = dict(zip(indices, zip(starts, limits, strict=True), strict=True))
        replies = []
        for index in trained:
            start, limit = bounds[index]
            stop = self.stop.search(text, start, limit)
            if not stop:
                return None
            replies.append((start, stop.end()))
        return Part(text[: replies[-1][1]], replies, trained)

    @cached_property
    def _only_appends(self) -> bool:
        """Whether no probe is split, and the shortcut agrees with the definition wherever it answers."""
        for messages, tools in probes():
            trained = [i for i, message in enumerate(messages) if is_trained(message)]
            try:
                part = self._in_one_render(messages, tools, trained)
            except RowError:
                continue  # the template refuses such a conversation by either route
            try:
                parts = self._turn_by_turn(messages, tools, trained)
            except RowError:
                parts = []
            if len(parts) > 1 or (part and [part] != parts):
                return False
        return bool(self.header)


# --- Finds the replies in a template's text, by comparing its renders. No generation tags are needed.


class ReplyFinder:
    def __init__(self, template: ChatTemplate, stops: list[str]) -> None:
        self.template = template
        self.end = stops[0]
        self.stop = any_of(stops)
        self.header = text_after(template, "user")
        self.footer = text_after(template, "assistant")
        self.turn_opening = self.stop.split(self.header)[-1].lstrip()
        self.epilogue = self._epilogue_of(self.footer)
        self.epilogue_with_tools = self._epilogue_of(text_after(template, "assistant", with_tools=True))

    def _epilogue_of(self, footer: str) -> str:
        """What a template adds to any conversation, such as Command R's closing instruction."""
        stop = self.stop.search(footer)
        epilogue = footer[stop.end() :] if stop else ""
        return epilogue if epilogue.strip() else ""

    @cached_property
    def thought_habits(self) -> "ReasoningBehaviour":

        return habits_of(self.template)

    def parts(self, messages: list[Message], tools: Tools) -> list[Part]:
        trained = [i for i, message in enumerate(messages) if is_trained(message)]
        messages = [for_template(message) for message in messages[: trained[-1] + 1]]
        if len(trained) > 1:
            return self._parts_of_several(messages, tools, trained)
        prompt, reply = self.last_turn(messages, tools)
        text = prompt + reply
        return [Part(text, [(len(prompt), len(text))], trained)]

    @cached_property
    def _parts_of_several(self) -> Callable[[list[Message], Tools, list[int]], list[Part]]:

        return SeveralReplies(self.template, self.header, self.stop, self.last_turn).parts

    def last_turn(self, messages: list[Message], tools: Tools) -> tuple[str, str]:
        """The serving prompt of the last message, and the text that the model should answer with."""
        if len(messages) == 1:
            raise RowError(
                "The first message is a trained reply, which has no prompt. Put a message before it."
            )
        prompt = self.template.render(messages[:-1], tools, prompt=True)
        reply = self._reply_after(prompt, messages, tools)
        if "reasoning_content" in messages[-1] or "</think>" in messages[-1]["content"]:
            reply = self._with_thought(prompt, reply, messages, tools)
        return prompt, reply

    def _with_thought(self, prompt: str, reply: str, messages: list[Message], tools: Tools) -> str:
        """R1-Distill's templates write every reply as history, without the reasoning that the model wrote."""

        *history, last = messages
        thought, answer = split_thought(last)
        if answer != last["content"]:
            if self.thought_habits.keeps_inline:
                return reply
            reply = self._reply_after(prompt, [*history, last | {"content": answer}], tools)
        return with_thought(prompt, reply, thought.strip(), self.thought_habits) if thought else reply

    def _reply_after(self, prompt: str, messages: list[Message], tools: Tools) -> str:
        whole = self.template.render(messages, tools)
        # DiffusionGemma's prompt goes on in the same turn after a result, but its history opens a new one.
        unwanted = self.turn_opening if messages[-2]["role"] == "tool" else ""
        if whole.startswith(prompt):
            reply = whole[len(prompt) :].removeprefix(unwanted)
        else:
            reply = realigned_reply(self.template, messages, tools, unwanted)
        reply = reply.removesuffix(self.epilogue_with_tools if tools else self.epilogue)
        stop = self.stop.search(reply)
        if stop:
            return reply[: stop.end()]
        return reply.removesuffix(self.footer) + self.end
