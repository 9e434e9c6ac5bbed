"""Reasoning in a reply's `<think>` tags, and reasoning for which a template leaves an empty thought."""

import re
from typing import NamedTuple

from finetune.data.tokenize.jinja import MARK, ChatTemplate, for_template, opens_thought, render_probe
from finetune.data.types import Message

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


class Habits(NamedTuple):
    """What a template does with the reasoning of a last reply."""

    keeps_apart: bool  # given as `reasoning_content`
    keeps_inline: bool  # given in `<think>` tags
    doubles: bool  # it writes a thought itself, and takes a reply's tags for a part of the answer


def habits_of(template: ChatTemplate) -> Habits:
    apart = for_template({"role": "assistant", "content": "Yes", "reasoning_content": MARK})
    inline = {"role": "assistant", "content": f"<think>\n{MARK}\n</think>\n\nYes"}
    # Only what follows the question counts: SmolLM3's system prompt mentions the tags.
    question = {"role": "user", "content": "Question" + MARK}
    written_apart = render_probe(template, [question, apart]).partition(MARK)[2]
    written_inline = render_probe(template, [question, inline]).partition(MARK)[2]
    writes_thoughts = MARK in written_apart or "</think>" in written_apart
    return Habits(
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


def with_thought(prompt: str, reply: str, thought: str, habits: Habits) -> str:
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
