"""Gemma 4's calls: `call:NAME{key:value}`. That is JSON with bare keys, and `<|"|>` around raw strings."""

import json
import re
from typing import Any

from finetune.data.types import RowError

QUOTE = '<|"|>'
BARE_KEY = re.compile(r"(?<=[{,])[^{}\[\],:]+(?=:)")
NONE = re.compile(r"(?<=[:\[,])None(?=[,\]}])")  # the templates' earlier revisions write null so


def read_gemma_call(block: str) -> dict[str, Any]:
    call = re.fullmatch(r"call:([^{]+)(\{.*)", block.strip(), re.DOTALL)
    if not call or block.count(QUOTE) % 2:
        raise RowError("A call is malformed.")
    arguments = ""
    for index, piece in enumerate(call[2].split(QUOTE)):
        is_string = index % 2 == 1
        if is_string:
            arguments += json.dumps(piece)
        else:
            arguments += BARE_KEY.sub(lambda key: json.dumps(key[0].strip()), NONE.sub("null", piece))
    return {"name": call[1].strip(), "arguments": arguments}
