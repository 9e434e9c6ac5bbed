"""A chat template as plain text: what it writes between one kind of message and the next.

A Modelfile cannot hold Jinja, but it can look such joints up. They are found by rendering marked chats.
"""

import re
from contextlib import suppress
from itertools import product

from finetune.data.tokenize.jinja import MARK, ChatTemplate
from finetune.data.types import Message, RowError

SYSTEM = f"{MARK}S"  # in a joint, it stands for the system prompt
ROLES = {"U": "user", "A": "assistant", "S": "system"}
CHATS = ["U", "UAUAU", "UA", "AU", "UASU", "UAUS", "USAU", "UASUAU"]


def chat_of(letters: str, text: str = MARK + "{}.") -> list[Message]:
    """A message for each letter. It holds `text`, with its number filled in."""
    return [{"role": ROLES[letter], "content": text.format(number)} for number, letter in enumerate(letters)]


class Joints:
    def __init__(self, template: ChatTemplate) -> None:
        self.template = template
        padded = chat_of("SUAU", "\n" + MARK + "{}.\n")
        text = self.render(padded) or self.render(padded[1:])
        self.trims = sorted({message["role"] for message in padded if message["content"] not in text})

        # By step, such as "user>assistant", and by whether the chat has a system prompt.
        self.texts: dict[tuple[str, bool], str] = {}
        for letters, has_system in product(CHATS, (False, True)):
            self._learn(chat_of(letters), has_system)

    def render(self, messages: list[Message]) -> str:
        """Empty if the template refuses. Ollama goes on with a last reply, so that gets no new header."""
        with suppress(RowError):
            return self.template.render(messages, [], prompt=messages[-1]["role"] != "assistant")
        return ""

    def _parts(self, messages: list[Message]) -> list[tuple[str, str]]:
        """Each message's step and text, and the step to the end. ollama.jinja does the same in Ollama."""
        last_user = max(number for number, message in enumerate(messages) if message["role"] == "user")
        parts = []
        before = "start"
        for number, message in enumerate(messages):
            role = message["role"]
            text = message["content"].strip() if role in self.trims else message["content"]
            parts.append((f"{before}>{role}" + ("!" if number >= last_user else ""), text))
            before = role
        return parts if before == "assistant" else [*parts, (f"{before}>end", "")]

    def _learn(self, messages: list[Message], has_system: bool) -> None:
        opening = [{"role": "system", "content": SYSTEM}] if has_system else []
        rest = self.render(opening + messages)
        found = {}
        for step, text in self._parts(messages):
            if text not in rest:
                return
            joint, _, rest = rest.partition(text) if text else (rest, "", "")
            found[step, has_system] = joint
        if not any(re.search(f"{MARK}[^S]", joint) for joint in found.values()):  # or a text stands twice
            self.texts = found | self.texts

    def gives_the_same(self, messages: list[Message]) -> bool:
        """Whether the joints make this chat's prompt as the template does, if the template takes it."""
        wanted = self.render(messages)
        has_system = messages[0]["role"] == "system"
        system = messages[0]["content"].strip() if "system" in self.trims else messages[0]["content"]
        made = ""
        for step, text in self._parts(messages[1:] if has_system else messages):
            made += self.texts.get((step, has_system), MARK).replace(SYSTEM, system) + text
        return not wanted or made == wanted
