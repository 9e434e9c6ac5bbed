"""A reply's reasoning, which a row may hold in `reasoning_content` or in `<think>` tags."""

import re

from finetune.data.tokenize.jinja import MARK, ChatTemplate
from finetune.data.types import Message

MOVED = "reasoning in `<think>` tags moved to where the chat template wants it"
TAGS_IN_ANSWER = "`</think>` inside an answer is trained as it is: reasoning must open the reply"
INLINE = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)
# Reasoning with no opening tag, as after a prompt that ends with `<think>`. Only a `</think>` that starts
# a line counts, since one within a line may only be a mention.
UNOPENED = re.compile(r"((?:(?!</?think>).)*)\n</think>\s*", re.DOTALL)
EMPTY_THOUGHT = re.compile(r"(\s*<think>\n?)?\s*</think>")


def has_reasoning(reply: Message) -> bool:
    return bool(reply.get("reasoning_content")) or "</think>" in reply["content"]


def opens_thought(prompt: str) -> bool:
    return prompt.rstrip().endswith("<think>")


def split_thought(reply: Message) -> tuple[str, str]:
    """The reply's reasoning, from `reasoning_content` or `<think>` tags, and its answer."""
    content = reply["content"]
    apart = reply.get("reasoning_content", "")
    inline = "</think>" in content and (INLINE.match(content) or UNOPENED.match(content))
    if not inline:
        return apart, content
    thoughts = dict.fromkeys([apart.strip(), inline[1].strip()])  # some data sets have the same text in both
    return "\n".join(filter(None, thoughts)), content[inline.end() :]


class ReasoningBehaviour:
    """What a template does with the reasoning of the last reply."""

    def __init__(self, template: ChatTemplate) -> None:
        def written(**fields: str) -> str:
            """The rendered reply, without the prompt, since SmolLM3's system prompt mentions the tags."""
            chat = [{"role": "user", "content": "Question" + MARK}, {"role": "assistant", **fields}]
            return template.probe(chat).partition(MARK)[2]

        apart = written(content="Yes", reasoning_content=MARK)
        inline = written(content=f"<think>\n{MARK}\n</think>\n\nYes")
        self.keeps_apart = MARK in apart
        self.keeps_inline = MARK in inline or not inline
        # Some templates write their own think block, and treat tags in the content as part of the answer.
        writes_thought = self.keeps_apart or "</think>" in apart
        self.doubles_thought = writes_thought and inline.count("</think>") > apart.count("</think>")

    def move_apart(self, message: Message, are_tags_escaped: bool, notes: set[str]) -> Message:
        """Moves reasoning from tags to `reasoning_content`, if the template would mishandle the tags."""
        must_move = (
            self.doubles_thought
            or message.get("reasoning_content")  # with both forms, any template would write two thoughts
            or (are_tags_escaped and (self.keeps_apart or not self.keeps_inline))
        )
        if message["role"] != "assistant" or not must_move:
            return message
        thought, answer = split_thought(message)
        if "</think>" in answer:
            notes.add(TAGS_IN_ANSWER)
        if answer == message["content"]:
            return message
        notes.add(MOVED)
        return message | {"content": answer} | ({"reasoning_content": thought} if thought else {})

    def insert(self, thought: str, prompt: str, reply: str) -> str:
        """Puts reasoning into the rendered text of a reply, if the template has left it out."""
        empty = EMPTY_THOUGHT.match(reply)
        if empty and empty[1]:
            return empty[1] + thought + reply[empty.end(1) :]
        if empty and opens_thought(prompt):
            return thought + reply
        is_closed = prompt.rstrip().endswith(("</think>", "</think"))  # RWKV's template omits the `>`
        if self.keeps_apart or self.keeps_inline or is_closed:
            return reply
        return f"<think>\n{thought}\n</think>\n\n{reply}"  # the template drops all reasoning, so add it here
