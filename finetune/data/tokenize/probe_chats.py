"""Conversations that show how a template treats tools, and a history that grows."""

from finetune.data.tokenize.jinja import PROBE_TOOL, ChatTemplate
from finetune.data.types import Message, RowError, Tools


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
