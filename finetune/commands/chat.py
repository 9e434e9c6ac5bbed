"""`finetune chat`: a conversation in the terminal."""

import os

from finetune.data.types import Conversation
from finetune.errors import UserError
from finetune.inference.dialogue import converse
from finetune.inference.options import MODEL_SETTINGS, require_known
from finetune.inference.prompts import PromptEncoder, read_tools
from finetune.inference.sampling import Sampling
from finetune.inference.session import Session


def chat(
    path: str,
    *,
    system: str = "",
    tools: str = "",
    compare: bool = False,
    base: str = "",
    base_dtype: str = "",
    max_tokens: int = 1024,
    temperature: float = 0.0,
    top_p: float = 1.0,
    seed: int = 0,
    **settings: str,
) -> None:
    """Talk with a model, a line for each message. docs/inference.md explains every option.

    PATH is a run folder, a checkpoint, a model folder or a Hub id.

    Args:
        system: a system prompt, in place of the run's.
        tools: a JSON list of tools, or data whose first row has some.
        compare: run the base model too.
        base: the base model, if it has moved.
        base_dtype: float8 or nf4, to fit a smaller card.
        max_tokens: the longest answer.
        temperature: 0 takes the likeliest token.
        top_p: sample among the likeliest tokens that add up to this share.

    Example:
        finetune chat runs/tickets --compare
    """
    require_known(settings, MODEL_SETTINGS, chat.__annotations__)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UserError("`chat` reads the terminal, so it runs in one process. Start it without torchrun")
    sampling = Sampling(max_tokens, temperature, top_p, seed)
    session = Session(path, base, compare, 1, base_dtype, settings, is_chat=True)
    encoder = PromptEncoder(session.tokenizer, system, read_tools(tools), data=session.saved.settings.data)
    encoder.remind_of_context()
    # A missing chat template is refused before the weights load.
    encoder.encode(Conversation([{"role": "user", "content": "Hello"}]))
    converse(session, encoder, sampling, takes_calls=bool(tools))
