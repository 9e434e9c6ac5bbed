"""The recipe of each family against its pipeline, then training, and the files that diffusers loads."""

from functools import cache
from types import SimpleNamespace

import pytest
import torch

from finetune.diffusion.data import Sample
from finetune.diffusion.encode import latent_encoder, text_encoder
from finetune.diffusion.families import Size
from finetune.diffusion.media import read_pixels
from finetune.diffusion.pipeline import Pipeline
from finetune.diffusion.task import DiffusionTask
from tests.test_utils import last_checkpoint, read_metrics, run_training
from tests.tiny_pipelines import FAMILIES, ROOT, diffusion_args, load_pipeline, mixed_dataset, pipeline_folder

VARIANTS = [*FAMILIES, "cogvideox_2b", "cogvideox_1_5"]


@cache
def encoded_sample(name):
    mixed_dataset()
    ours = Pipeline(str(pipeline_folder(name)))
    size = ours.family.nearest_valid(Size(9, 64, 128) if name == "ltx" else Size(9, 32, 64))
    sample = Sample(ROOT / "clips/0.mp4", "a red cat", "", 4, size, "bicubic")
    encode_text = text_encoder(ours, torch.float32)
    texts = [encode_text(sample._replace(caption=caption)) for caption in (sample.caption, "a blue cat")]
    latents = latent_encoder(ours)(sample)
    return SimpleNamespace(family=ours.family, sample=sample, texts=texts, latents=latents)


def sample_with(pipe, known, steps, **options):
    frames, height, width = known.sample.size
    options |= {"num_frames": frames} if known.family.is_video else {}
    pipe(
        prompt="a red cat", height=height, width=width, num_inference_steps=steps, guidance_scale=1, **options
    )


def level_of(name, timestep):
    if name.startswith("cogvideox"):
        return (timestep + 0.5) / 1000
    return timestep if name == "flux" else timestep / 1000


@pytest.mark.parametrize("name", VARIANTS)
def test_the_transformer_gets_what_the_pipeline_gives_it(name):
    known, pipe, calls = encoded_sample(name), load_pipeline(name), []
    pipe.transformer.register_forward_pre_hook(lambda _, __, given: calls.append(given), with_kwargs=True)
    sample_with(pipe, known, 3, output_type="latent")
    theirs = {key: value for key, value in calls[1].items() if torch.is_tensor(value) or value}

    mean, level = known.latents["mean"], level_of(name, theirs["timestep"])
    ours, _ = known.family.example(mean, torch.randn_like(mean), level, known.sample.size, known.texts[0])
    assert ours.pop("hidden_states").shape == theirs.pop("hidden_states").shape
    torch.testing.assert_close(ours, theirs, check_dtype=False)
    assert not torch.allclose(*(text["encoder_hidden_states"] for text in known.texts), atol=1e-3)

    if not name.startswith("cogvideox"):
        sigma, _, _ = known.family.add_noise(torch.zeros_like(mean), torch.ones_like(mean), level)
        assert sigma.mean().item() == pytest.approx(pipe.scheduler.sigmas[1].item(), abs=1e-3)


@pytest.mark.parametrize("name", VARIANTS)
def test_sampling_by_our_target_leads_to_the_latent_that_the_vae_gave(name):
    known, pipe = encoded_sample(name), load_pipeline(name)
    family, mean, sample = known.family, known.latents["mean"], known.sample

    def perfect(hidden_states, timestep, **_):
        """Works out which noise gives this input. The input and the target are linear in the noise."""
        level, text = level_of(name, timestep), known.texts[0]
        (at_0, target_0), (at_1, target_1) = (
            family.example(mean, torch.full_like(mean, noise), level, sample.size, text) for noise in (0, 1)
        )
        noise = (hidden_states - at_0["hidden_states"]) / (at_1["hidden_states"] - at_0["hidden_states"])
        return (target_0 + noise * (target_1 - target_0),)

    def decode(latents, *_, **__):
        raise StopIteration(latents)

    pixels = read_pixels(sample.path, 4, sample.size, "bicubic")[None]
    raw = pipe.vae.encode(pixels if family.is_video else pixels[:, :, 0]).latent_dist
    pipe.transformer.forward, pipe.vae.decode = perfect, decode
    with pytest.raises(StopIteration) as decoded:
        sample_with(pipe, known, 3)
    # Wan's pipeline rounds its timesteps.
    torch.testing.assert_close(decoded.value.value, raw.mean, atol=2e-2 if name == "wan" else 1e-4, rtol=0)

    shifted, _ = family.normalise(
        pipe.vae, *[(raw.mean + raw.std).view(1, raw.mean.size(1), -1, *mean.shape[3:])] * 2
    )
    torch.testing.assert_close(mean + known.latents["std"], shifted, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("lora", [True, False], ids=["lora", "full"])
@pytest.mark.parametrize("name", FAMILIES)
def test_training_lowers_the_loss_and_diffusers_loads_the_result(name, lora, tmp_path, monkeypatch):
    tasks, begin = [], DiffusionTask.train_steps

    def one_fixed_step(task, start):
        tasks.append(task)
        return iter([next(begin(task, start))] * 4)

    monkeypatch.setattr(DiffusionTask, "train_steps", one_fixed_step)
    settings = {"lora.enable": lora, "lora.scaling": 3, "optim.lr": 1e-2 if lora else 2e-3}
    run = run_training(diffusion_args(name, tmp_path, settings, max_steps=4, packs_per_step=1, no_eval=True))
    losses = read_metrics(run, "loss")
    assert losses[-1] < 0.97 * losses[0]

    known, pipe, folder = encoded_sample(name), load_pipeline(name), last_checkpoint(run) / "diffusers"
    mean, level = known.latents["mean"], torch.tensor([0.6])
    inputs, _ = known.family.example(mean, torch.randn_like(mean), level, known.sample.size, known.texts[0])
    ours, untrained = tasks[0].model(**inputs).sample, pipe.transformer(**inputs).sample
    if lora:
        pipe.load_lora_weights(folder)
    else:
        pipe.transformer = type(pipe.transformer).from_pretrained(folder, subfolder="transformer")
    torch.testing.assert_close(pipe.transformer(**inputs).sample, ours, atol=1e-5, rtol=1e-4)
    assert (ours - untrained).abs().max() > 1e-2
