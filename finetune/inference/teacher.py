"""The teacher of a run that distils: any saved model that has the student's tokens."""

import hashlib
import logging
import re
from itertools import zip_longest

from finetune.args import TrainArgs
from finetune.build.base_model import base_fingerprints
from finetune.data.tokenize.tokenizer import Tokenizer
from finetune.engine.base import Engine
from finetune.errors import SettingError, SharedError, UserError, require
from finetune.inference.session import Session
from finetune.model.quantised import QUANTISED_BYTES
from finetune.ranks.group import fail_on_all_ranks, get_device
from finetune.ranks.hardware import resolve_dtype
from finetune.run.record import checksum
from finetune.tasks.inputs import Inputs
from finetune.vision.markers import open_vision
from finetune.vision.tower import ImageRows
from finetune.wrapped_model import new_model

logger = logging.getLogger(__name__)

KEY = "reinforcement.teacher"
BY_TEXT = (
    "To learn from its text instead, run `finetune generate TEACHER --prompts FILE --out NEW`, and `init NEW`"
)
PADDING = re.compile(r"|[<\[].*(pad|unused).*[>\]]", re.IGNORECASE)  # no token, or one like <|PAD_TOKEN|>


class Teacher:
    def __init__(self, args: TrainArgs, inputs: Inputs) -> None:
        """Refuses a teacher that does not fit the student. It loads no weights. Call it on every rank."""
        self.args, self.inputs = args, inputs
        settings = args.reinforcement
        # A resumed run has `auto` resolved. The teacher must get the same dtype as at the first start.
        dtype = resolve_dtype(args.param_dtype, get_device(), inputs.model_source.args.fits_float16)
        is_usual = dtype == resolve_dtype("auto", get_device())
        given = {} if is_usual else {"param_dtype": str(dtype).removeprefix("torch.")}
        datasets = inputs.datasets
        try:
            self.session = Session(settings.teacher, "", False, 1, settings.teacher_dtype, given)
            self.session.check_length(max(each.longest for each in [*datasets.train, *datasets.eval]))
        except UserError as error:
            problem = (
                str(error).replace("--base_dtype", f"{KEY}_dtype").replace("`model_id_or_path`", f"`{KEY}`")
            )
            raise SharedError(f"`{KEY}` cannot be used. {problem}") from error
        with fail_on_all_ranks():
            _require_same_tokens(inputs.tokenizer, self.session.tokenizer)
            if datasets.pictures:
                self._require_same_sight()
        own, theirs = args.data.wording, self.session.saved.settings.data.wording
        for name, key in (("system", "data.system"), ("template", "data.prompt_template")):
            if (text := getattr(theirs, name)) and text != getattr(own, name):
                logger.warning(
                    f"The teacher reads the student's prompts, but was tuned with `{key}` {text!r:.200}"
                )

    def _require_same_sight(self) -> None:
        source = self.session.saved.whole or self.session.saved.base
        blind = self.session.tokenizer.vision.refusal
        require(not blind, KEY, f"cannot read the data's images. {blind}")
        vision = open_vision(source.folder, source.args, source.name, self.args.data.image_size)
        is_same = vision.fingerprint == self.inputs.tokenizer.vision.fingerprint
        require(is_same, KEY, f"turns an image into other tokens than the student does. {BY_TEXT}")

    @property
    def nbytes(self) -> float:
        """Roughly what its weights take on each rank."""
        session = self.session
        size = session.dtype.itemsize
        quantised = QUANTISED_BYTES.get(session.base_dtype, size)
        params = new_model(session.args, session.dtype).named_parameters()
        return sum(
            param.numel() * (quantised if name.startswith("layers") else size) for name, param in params
        )

    def load(self) -> tuple[Engine, str]:
        """The whole model, on this rank's device, and a hash of its weights. Call it on every rank."""
        engine = self.session.load("tuned")
        weights = self.session.saved.tuned_weights()
        vision = self.inputs.tokenizer.vision
        engine.images = ImageRows(vision, weights.stored, engine.dtype, self.args.cache_folder)
        engine.images.encode_all(self.inputs.datasets.pictures)
        adapter = sorted(weights.adapter.glob("adapter_*")) if weights.adapter else []
        described = repr([base_fingerprints(weights.stored), *map(checksum, adapter)])
        return engine, hashlib.sha256(described.encode()).hexdigest()


def _require_same_tokens(student: Tokenizer, teacher: Tokenizer) -> None:
    """The teacher reads the student's ids, so they must mean the same. A head's spare rows are no tokens."""
    ours, theirs = ([each.decode([i]) for i in range(each.vocab_size)] for each in (student, teacher))
    for token_id, (own, other) in enumerate(zip_longest(ours, theirs, fillvalue="")):
        if own != other and not (PADDING.fullmatch(own) and PADDING.fullmatch(other)):
            problem = f"has other tokens: its id {token_id} is {other!r}, and the student's is {own!r}"
            raise SettingError(KEY, f"{problem}. {BY_TEXT}")
    own, other = ours[student.stop_ids[0]], theirs[teacher.stop_ids[0]]
    if own != other:
        problem = f"ends a reply with {other} and the student with {own}, so the student would never stop"
        raise SettingError(KEY, f"{problem}. {BY_TEXT}")
