"""What differs between the model families. Each class mirrors the family's pipeline in diffusers.

Until `lay_out`, a batch of latents is (batch, channels, frames, height, width), and an image has one frame.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from finetune.errors import require

GUIDANCE = 1.0  # the guidance scale in training, for models that take one as an input


class Size(NamedTuple):
    frames: int
    height: int
    width: int

    def __str__(self) -> str:
        return "x".join(map(str, self))


# Without buckets, a file keeps its aspect ratio, and is limited to this many frames and this area.
LARGEST_FOR_IMAGES = Size(1, 1024, 1024)
LARGEST_FOR_VIDEOS = Size(49, 480, 720)


class Family:
    """Flow matching: the input lies between a latent and noise, and the target is noise minus latent."""

    is_video = True
    splits_context = False
    text_names = ["encoder_hidden_states"]  # the transformer's names for what `encode_prompt` returns
    text_options: dict[str, Any] = {"do_classifier_free_guidance": False}

    def __init__(self, pipe: Any) -> None:
        """`pipe` needs its configurations only, and no weights."""
        self.pipe = pipe
        self.config = pipe.transformer.config

    @property
    def grid(self) -> tuple[int, int]:
        """One token's extent: (frames, pixels along each side)."""
        pipe = self.pipe
        return pipe.vae_scale_factor_temporal, pipe.vae_scale_factor_spatial * self.config.patch_size

    def nearest_valid(self, size: Size) -> Size:
        """Rounds `size` to whole tokens. The VAE encodes the first frame alone, and the rest in groups."""
        frames, side = self.grid
        height, width = (max((pixels + side // 2) // side, 1) * side for pixels in (size.height, size.width))
        groups = (size.frames - 1 + frames // 2) // frames if self.is_video else 0
        return Size(1 + groups * frames, height, width)

    def tokens(self, size: Size) -> int:
        frames, side = self.grid
        return (1 + (size.frames - 1) // frames) * (size.height // side) * (size.width // side)

    def normalise(self, vae: Any, mean: Tensor, std: Tensor) -> tuple[Tensor, Tensor]:
        """Shifts and scales the VAE's mean and std to those of the latents that the transformer sees."""
        shift, scale = (torch.as_tensor(x).to(mean).view(-1, 1, 1, 1) for x in self.shift_and_scale(vae))
        return (mean - shift) * scale, std * scale

    def shift_and_scale(self, vae: Any) -> tuple[Any, Any]:
        return 0.0, vae.config.scaling_factor

    def add_noise(self, latents: Tensor, noise: Tensor, level: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The input, the target and the timestep. `level` runs from 0 (clean) to 1, for each sample."""
        return latents.lerp(noise, level.view(-1, 1, 1, 1, 1)), noise - latents, 1000 * level

    def lay_out(self, latents: Tensor) -> Tensor:
        """Reshapes latents to the layout that the transformer takes."""
        return latents

    def arguments(self, latents: Tensor, size: Size, text: dict[str, Tensor]) -> dict[str, Any]:
        """What the transformer takes besides the input, the timestep and the text."""
        return {}

    def example(
        self, latents: Tensor, noise: Tensor, level: Tensor, size: Size, text: dict[str, Tensor]
    ) -> tuple[dict[str, Any], Tensor]:
        """All the transformer's arguments, and what it should return."""
        noisy, target, timestep = self.add_noise(latents, noise, level)
        inputs = {"hidden_states": self.lay_out(noisy).to(text[self.text_names[0]]), "timestep": timestep}
        return inputs | text | self.arguments(latents, size, text), self.lay_out(target)


class CogVideoX(Family):
    """The only family without flow matching: it uses v-prediction, at integer timesteps."""

    def __init__(self, pipe: Any) -> None:
        super().__init__(pipe)
        kind = pipe.scheduler.config.prediction_type
        require(kind == "v_prediction", "model_id_or_path", f"has a scheduler for {kind}, not v_prediction")

    def normalise(self, vae: Any, mean: Tensor, std: Tensor) -> tuple[Tensor, Tensor]:
        # Version 1.5 takes latent frames in pairs, so the first may be repeated. Sampling drops that copy.
        spare = -mean.size(2) % (self.config.patch_size_t or 1)
        frames = [0] * spare + list(range(mean.size(2)))
        return super().normalise(vae, mean[:, :, frames], std[:, :, frames])

    def add_noise(self, latents: Tensor, noise: Tensor, level: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        scheduler = self.pipe.scheduler
        steps = scheduler.config.num_train_timesteps
        timestep = (level * steps).long().clamp(max=steps - 1)
        noisy = scheduler.add_noise(latents, noise, timestep)
        return noisy, scheduler.get_velocity(latents, noise, timestep), timestep

    def lay_out(self, latents: Tensor) -> Tensor:
        return latents.transpose(1, 2)

    def arguments(self, latents: Tensor, size: Size, text: dict[str, Tensor]) -> dict[str, Any]:
        if not self.config.use_rotary_positional_embeddings:
            return {}
        rotary = self.pipe._prepare_rotary_positional_embeddings
        return {"image_rotary_emb": rotary(size.height, size.width, latents.size(2), latents.device)}


class CogView4(Family):
    is_video = False

    @property
    def grid(self) -> tuple[int, int]:
        return 1, self.pipe.vae_scale_factor * self.config.patch_size

    def add_noise(self, latents: Tensor, noise: Tensor, level: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Shifts the noise level up for larger images. The timestep keeps the unshifted level."""
        scheduler = self.pipe.scheduler.config
        tokens = latents.shape[3:].numel() / self.config.patch_size**2
        shift = scheduler.base_shift + scheduler.max_shift * math.sqrt(tokens / scheduler.base_image_seq_len)
        noisy, target, _ = super().add_noise(latents, noise, shift * level / (1 + (shift - 1) * level))
        return noisy, target, 1000 * level

    def lay_out(self, latents: Tensor) -> Tensor:
        return latents.squeeze(2)

    def arguments(self, latents: Tensor, size: Size, text: dict[str, Tensor]) -> dict[str, Any]:
        sides = text["encoder_hidden_states"].new_tensor([(size.height, size.width)] * len(latents))
        return {"original_size": sides, "target_size": sides, "crop_coords": torch.zeros_like(sides)}


class Flux(Family):
    is_video = False
    splits_context = True
    text_names = ["encoder_hidden_states", "pooled_projections"]
    text_options: dict[str, Any] = {}

    @property
    def grid(self) -> tuple[int, int]:
        return 1, self.pipe.vae_scale_factor * 2

    def shift_and_scale(self, vae: Any) -> tuple[Any, Any]:
        return vae.config.shift_factor, vae.config.scaling_factor

    def add_noise(self, latents: Tensor, noise: Tensor, level: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        noisy, target, _ = super().add_noise(latents, noise, level)
        return noisy, target, level

    def lay_out(self, latents: Tensor) -> Tensor:
        images = latents.squeeze(2).contiguous()
        return self.pipe._pack_latents(images, *images.shape)

    def arguments(self, latents: Tensor, size: Size, text: dict[str, Tensor]) -> dict[str, Any]:
        words = text["encoder_hidden_states"]
        batch, _, _, height, width = latents.shape
        ids = self.pipe._prepare_latent_image_ids(batch, height // 2, width // 2, words.device, words.dtype)
        guidance = latents.new_full([batch], GUIDANCE) if self.config.guidance_embeds else None
        return {"img_ids": ids, "txt_ids": words.new_zeros(words.size(1), 3), "guidance": guidance}


class HunyuanVideo(Family):
    text_names = ["encoder_hidden_states", "pooled_projections", "encoder_attention_mask"]
    text_options: dict[str, Any] = {}

    def arguments(self, latents: Tensor, size: Size, text: dict[str, Tensor]) -> dict[str, Any]:
        return {"guidance": latents.new_full([len(latents)], 1000 * GUIDANCE)}


class LTXVideo(Family):
    text_names = ["encoder_hidden_states", "encoder_attention_mask"]
    frame_rate = 25  # the default when sampling, which RoPE's time axis must match

    @property
    def grid(self) -> tuple[int, int]:
        return self.pipe.vae_temporal_compression_ratio, self.pipe.vae_spatial_compression_ratio

    def shift_and_scale(self, vae: Any) -> tuple[Any, Any]:
        return vae.latents_mean, vae.config.scaling_factor / vae.latents_std

    def lay_out(self, latents: Tensor) -> Tensor:
        return self.pipe._pack_latents(latents, self.config.patch_size, self.config.patch_size_t)

    def arguments(self, latents: Tensor, size: Size, text: dict[str, Tensor]) -> dict[str, Any]:
        frames, side = self.grid
        shape = dict(zip(("num_frames", "height", "width"), latents.shape[2:], strict=True))
        return shape | {"rope_interpolation_scale": (frames / self.frame_rate, side, side)}


class Wan(Family):
    splits_context = True
    # `encode_prompt` alone would take 226 tokens, but sampling takes 512.
    text_options = Family.text_options | {"max_sequence_length": 512}

    @property
    def grid(self) -> tuple[int, int]:
        pipe = self.pipe
        return pipe.vae_scale_factor_temporal, pipe.vae_scale_factor_spatial * self.config.patch_size[1]

    def shift_and_scale(self, vae: Any) -> tuple[Any, Any]:
        return vae.config.latents_mean, 1 / torch.tensor(vae.config.latents_std)


FAMILIES: dict[str, type[Family]] = {
    "CogVideoXPipeline": CogVideoX,
    "CogView4Pipeline": CogView4,
    "FluxPipeline": Flux,
    "HunyuanVideoPipeline": HunyuanVideo,
    "LTXPipeline": LTXVideo,
    "WanPipeline": Wan,
}


def choose_size(own: Size, buckets: list[Size], family: Family) -> Size:
    """Picks the bucket with the most frames the clip can fill, then nearest aspect ratio, then most area."""
    if not buckets:
        limit = LARGEST_FOR_VIDEOS if family.is_video else LARGEST_FOR_IMAGES
        scale = min(math.sqrt(limit.height * limit.width / (own.height * own.width)), 1)
        return Size(min(own.frames, limit.frames), round(own.height * scale), round(own.width * scale))
    frames = family.nearest_valid(own).frames

    def distance(bucket: Size) -> tuple[float, ...]:
        spare = frames - family.nearest_valid(bucket).frames
        stretch = abs(math.log(bucket.width * own.height / (bucket.height * own.width)))
        return spare < 0, abs(spare), round(stretch, 9), -bucket.height * bucket.width

    return min(buckets, key=distance)


def fit_size(own: Size, buckets: list[Size], family: Family) -> tuple[Size, list[str]]:
    """A size that the model takes, and remarks on where it differs from what was asked for."""
    bucket = choose_size(own, buckets, family)
    valid_bucket = family.nearest_valid(bucket)
    frames = family.nearest_valid(own).frames
    size = valid_bucket
    remarks = []
    if not family.is_video and own.frames > 1:
        remarks.append("An image model takes only the first frame of a video")
    elif frames < valid_bucket.frames:
        size = valid_bucket._replace(frames=frames)
        remarks.append(f"A clip too short for its bucket of {bucket} stays short")
    if valid_bucket != bucket:
        what = f"The bucket {bucket} becomes {valid_bucket}," if buckets else "A file's size is moved to"
        remarks.append(f"{what} the nearest size that the model takes")
    return size, remarks
