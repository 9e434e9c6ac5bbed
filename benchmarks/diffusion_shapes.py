"""Trains a tiny CogView4 pipeline from scratch on coloured shapes, and checks the colours that it samples.

    python -m benchmarks.diffusion_shapes OUT

The VAE is fitted here first. The transformer goes through `finetune train` and `finetune generate`.
OUT/sheet.png has a row for each prompt: one training image, two untrained samples, then trained ones.
"""

import random
from itertools import product
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw

from finetune.commands.cli import run_command
from finetune.commands.generate import generate
from tests.tiny_pipelines import cogview4, image_vae
from train import train

SIDE, TRIES = 32, 8
COLOURS = {"red": (220, 30, 30), "green": (30, 180, 50), "blue": (40, 70, 230), "yellow": (235, 220, 40)}
KINDS = list(product(COLOURS, ["circle", "square"]))


def draw(colour: str, shape: str) -> Image.Image:
    image, width = Image.new("RGB", (SIDE, SIDE)), random.randint(16, 20)
    left, top = (random.randint(4, SIDE - 4 - width) for _ in range(2))
    pen = ImageDraw.Draw(image)
    (pen.ellipse if shape == "circle" else pen.rectangle)(
        (left, top, left + width, top + width), COLOURS[colour]
    )
    return image


def fitted_vae(images: list[Image.Image]) -> torch.nn.Module:
    pixels = torch.from_numpy(np.array(images)).permute(0, 3, 1, 2) / 127.5 - 1
    vae = image_vae(block_out_channels=(8, 16, 16), mid_block_add_attention=False)
    optimizer = torch.optim.Adam(vae.parameters(), 5e-3)
    for _ in range(400):
        batch = pixels[torch.randint(len(pixels), [8])]
        latents = vae.encode(batch).latent_dist
        (
            (vae.decode(latents.sample()).sample - batch).square().mean() + 1e-6 * latents.kl().mean()
        ).backward()
        optimizer.step()
        optimizer.zero_grad()
    vae.register_to_config(scaling_factor=1 / vae.encode(pixels[:64]).latent_dist.mean.std().item())
    return vae


def sample(model: Path, out: Path) -> list[Image.Image]:
    sizes = {"height": str(SIDE), "width": str(SIDE), "steps": "12", "guidance": "1"}
    generate(
        str(model), prompts=str(out.with_name("prompts.txt")), out=str(out), param_dtype="float32", **sizes
    )
    return [Image.open(path) for path in sorted(out.glob("*.png"))]


def colour_of(image: Image.Image) -> str:
    """The nearest to the middle of the image, which every training shape covers."""
    middle = np.asarray(image)[12:20, 12:20].mean((0, 1))
    known = COLOURS | {"black": (0, 0, 0), "grey": (128, 128, 128)}
    return min(known, key=lambda name: np.square(middle - known[name]).sum())


def main(out: str, steps: int = 800) -> None:
    random.seed(0)
    torch.manual_seed(0)
    folder, kinds = Path(out).resolve(), KINDS * 32
    (folder / "data").mkdir(parents=True)
    images = [draw(*kind) for kind in kinds]
    for index, (image, (colour, shape)) in enumerate(zip(images, kinds, strict=True)):
        image.save(folder / f"data/{index}.png")
        (folder / f"data/{index}.txt").write_text(f"a {colour} {shape}")
    network = {"num_attention_heads": 4, "time_embed_dim": 32}
    pipe = cogview4(fitted_vae(images), **network)
    # The text encoder stays random. At its usual 0.02, words would vanish beside the next layer's bias.
    torch.nn.init.normal_(pipe.text_encoder.embed_tokens.weight[1:])
    pipe.save_pretrained(folder / "pipeline")

    (folder / "run.yaml").write_text(
        f"data: {{eval_fraction: 0.1}}\nlora: {{enable: false}}\noptim: {{lr: 3e-3}}\nmax_steps: {steps}\n"
        "batch_size: 16\nparam_dtype: float32\ncheckpoint: false\ncompile: false\nlog_freq: 200\n"
    )
    places = {
        "model_id_or_path": "pipeline",
        "data.dataset_config": "data",
        "run_dir": "run",
        "cache_dir": "cache",
    }
    train(str(folder / "run.yaml"), **{key: folder / name for key, name in places.items()})

    asked = [kind for kind in KINDS for _ in range(TRIES)]
    (folder / "prompts.txt").write_text("".join(f"a {colour} {shape}\n" for colour, shape in asked))
    before, after = sample(folder / "pipeline", folder / "before"), sample(folder / "run", folder / "after")
    for label, samples in (("Untrained", before), ("Trained", after)):
        right = sum(colour_of(image) == colour for image, (colour, _) in zip(samples, asked, strict=True))
        print(f"{label}: {right} of {len(asked)} samples have the prompt's colour")
    rows = [
        [images[row], *before[row * TRIES :][:2], *after[row * TRIES :][:TRIES]] for row in range(len(KINDS))
    ]
    Image.fromarray(np.vstack([np.hstack(row) for row in rows]).repeat(3, 0).repeat(3, 1)).save(
        folder / "sheet.png"
    )


if __name__ == "__main__":
    run_command(main, "diffusion_shapes")
