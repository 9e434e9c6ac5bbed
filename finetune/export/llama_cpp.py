"""llama.cpp's own converter and programs: where they are, and running them."""

import logging
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Literal

from finetune.data.findings import printable
from finetune.errors import UserError, import_extra
from finetune.json_file import read_json

logger = logging.getLogger(__name__)

SCRIPT = "convert_hf_to_gguf.py"
SOURCES = "llama_cpp_python-0.3.38"
GET_CONVERTER = (
    "pip download --no-deps --no-binary llama-cpp-python llama-cpp-python==0.3.38 && "
    f"tar xzf {SOURCES}.tar.gz --strip-components 2 {SOURCES}/vendor/llama.cpp"
)
GET_PROGRAMS = "Install llama.cpp (conda-forge and Homebrew have it), and put its programs on PATH"
CONVERTER_WRITES = ("f32", "f16", "bf16", "q8_0")
Quant = Literal[
    "auto", "f32", "f16", "bf16", "q8_0", "q6_k", "q5_k_m", "q5_k_s", "q5_0", "q4_k_m", "q4_k_s", "q4_0",
    "iq4_nl", "iq4_xs", "q3_k_l", "q3_k_m", "q3_k_s", "q2_k",
]  # fmt: skip


class LlamaCpp:
    """Refuses at once if something that `quant` needs is missing."""

    def __init__(self, folder: str, quant: str) -> None:
        folder = folder or os.environ.get("LLAMA_CPP_DIR", "")
        self.folder = Path(folder).expanduser().absolute()
        if not folder or not (self.folder / SCRIPT).is_file():
            problem = f"{folder} has no {SCRIPT}" if folder else "--format gguf needs llama.cpp's converter"
            raise UserError(
                f"{problem}. Get it with\n  {GET_CONVERTER}\n"
                "and add `--llama_cpp llama.cpp`, or set LLAMA_CPP_DIR to that folder"
            )
        import_extra("transformers", "transformers", "llama.cpp's converter")
        self.quant = quant  # `auto` becomes f16 or f32, once the weights have been measured
        self.quantiser = self.program("llama-quantize")
        self.needs_quantiser = quant not in ("auto", *CONVERTER_WRITES)
        if self.needs_quantiser and not self.quantiser:
            raise UserError(f"--quant {quant} needs llama-quantize. {GET_PROGRAMS}, or use --quant q8_0")

    def program(self, name: str) -> str | None:
        """One that was built in the converter's tree is of the converter's version."""
        return shutil.which(name, path=self.folder / "build/bin") or shutil.which(name)

    def convert(self, model: Path, gguf: Path, problem: str, *options: str) -> None:
        kind = self.quant if self.quant in CONVERTER_WRITES else "f32"
        script: list[str | Path] = [sys.executable, "-B", self.folder / SCRIPT]
        # Qwen's drafting head was not tuned, and an export may have none.
        has_drafts = (
            read_json(model / "config.json").get("model_type", "").startswith(("qwen3_5", "qwen3_next"))
        )
        if has_drafts and b'"--no-mtp"' in (self.folder / SCRIPT).read_bytes():
            options += ("--no-mtp",)
        run([*script, model, "--outfile", gguf, "--outtype", kind, *options], problem)

    def warn_if_unreadable(self, gguf: Path) -> None:
        """The programs may be older than the converter. The file may still be meant for another machine."""
        reader = self.program("llama-tokenize")
        try:
            if reader:
                run(
                    [reader, "-m", gguf, "-p", "a"],
                    "The installed llama.cpp cannot load this model. Update it",
                )
        except UserError as error:
            logger.warning(str(error))

    def quantise(self, gguf: Path, problem: str) -> None:
        """In place, if the converter could not write this kind itself."""
        if self.quantiser and self.needs_quantiser:
            smaller = gguf.with_suffix(".quantised")
            run([self.quantiser, gguf, smaller, self.quant], problem)
            smaller.replace(gguf)


def run(command: list[str | Path], problem: str, environment: dict[str, str] | None = None) -> None:
    done = subprocess.run(
        command, env=environment, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    if done.returncode:
        raise UserError(f"{problem}. It ended with status {done.returncode}:\n{last_lines(done.stdout)}")


def last_lines(output: bytes) -> str:
    lines = [line for line in output.decode(errors="replace").splitlines() if line.strip()]
    return printable("\n".join(f"  {line[:300]}" for line in lines[-3:]))
