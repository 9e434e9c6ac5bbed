"""A random pipeline of about 1 MB for each diffusion family, and media to train it on."""

import json
import os
from pathlib import Path

import diffusers
import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image

from finetune.args import TrainArgs
from finetune.diffusion.media import write_video
from tests.test_utils import MODEL_PATH

ROOT = Path(MODEL_PATH).parent / "diffusion"
FAMILIES = ["cogvideox", "cogview4", "flux", "hunyuan", "ltx", "wan"]
WORDS = ["a", "red", "green", "blue", "yellow", "circle", "square", "triangle", "cat", "TEST", "big"]
VAE = {"block_out_channels": (8, 8, 8, 8), "latent_channels": 4, "layers_per_block": 1, "norm_num_groups": 2}
NETWORK = {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 16}
NETWORK |= {"in_channels": 4, "out_channels": 4}
DECODER = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 3}
DECODER |= {"vocab_size": 32, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
T5 = {"vocab_size": 32, "d_model": 16, "d_ff": 16, "d_kv": 8, "num_heads": 2, "num_layers": 1}

transformers.utils.logging.disable_progress_bar()
diffusers.utils.logging.disable_progress_bar()


def tokenizer():
    """Of whole words: HunyuanVideo drops the first 95 tokens, which are meant to be its template."""
    vocabulary = {word: index for index, word in enumerate(["<pad>", "<s>", "</s>", "<unk>", *WORDS])}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    inner.post_processor = tokenizers.processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 2)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="<pad>", model_max_length=77
    )


def t5():
    return transformers.T5EncoderModel(transformers.T5Config(**T5))


def clip():
    return transformers.CLIPTextModel(transformers.CLIPTextConfig(**DECODER))


def image_vae(**changes):
    levels = len((VAE | changes)["block_out_channels"])
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * levels}
    blocks["up_block_types"] = ["UpDecoderBlock2D"] * levels
    return diffusers.AutoencoderKL(**VAE | blocks | changes)


def cogvideox(**changes):
    sizes = {"sample_height": 8, "sample_width": 8, "sample_frames": 9, "time_embed_dim": 8}
    settings = NETWORK | sizes | {"text_embed_dim": 16, "use_rotary_positional_embeddings": True} | changes
    return diffusers.CogVideoXPipeline(
        tokenizer(),
        t5(),
        diffusers.AutoencoderKLCogVideoX(**VAE),
        diffusers.CogVideoXTransformer3DModel(**settings),
        diffusers.CogVideoXDDIMScheduler(
            prediction_type="v_prediction",
            rescale_betas_zero_snr=True,
            timestep_spacing="trailing",
            clip_sample=False,
            snr_shift_scale=1.0,
        ),
    )


def cogvideox_2b():
    return cogvideox(use_rotary_positional_embeddings=False)


def cogvideox_1_5():
    return cogvideox(patch_size_t=2)


def cogview4(vae=None, **changes):
    settings = NETWORK | {"text_embed_dim": 16, "time_embed_dim": 8, "condition_dim": 4} | changes
    return diffusers.CogView4Pipeline(
        tokenizer(),
        transformers.GlmModel(transformers.GlmConfig(**DECODER, head_dim=8, num_key_value_heads=2)),
        vae or image_vae(),
        diffusers.CogView4Transformer2DModel(**settings),
        diffusers.FlowMatchEulerDiscreteScheduler(
            use_dynamic_shifting=True, time_shift_type="linear", base_shift=0.25, max_shift=0.75
        ),
    )


def flux():
    settings = NETWORK | {"in_channels": 16, "out_channels": 16, "axes_dims_rope": (4, 6, 6)}
    widths = {"joint_attention_dim": 16, "pooled_projection_dim": 16}
    return diffusers.FluxPipeline(
        diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
        image_vae(shift_factor=0.1),
        clip(),
        tokenizer(),
        t5(),
        tokenizer(),
        diffusers.FluxTransformer2DModel(**settings, **widths, num_single_layers=1, guidance_embeds=True),
    )


def hunyuan():
    settings = NETWORK | {"num_single_layers": 1, "num_refiner_layers": 1, "rope_axes_dim": (4, 6, 6)}
    return diffusers.HunyuanVideoPipeline(
        transformers.LlamaModel(transformers.LlamaConfig(**DECODER)),
        tokenizer(),
        diffusers.HunyuanVideoTransformer3DModel(**settings, text_embed_dim=16, pooled_projection_dim=16),
        diffusers.AutoencoderKLHunyuanVideo(**VAE),
        diffusers.FlowMatchEulerDiscreteScheduler(),
        clip(),
        tokenizer(),
    )


def ltx():
    halves = {"block_out_channels": (8,) * 4, "layers_per_block": (1,) * 5}
    vae = diffusers.AutoencoderKLLTXVideo(
        latent_channels=4, **halves, **{f"decoder_{key}": value for key, value in halves.items()}
    )
    vae.latents_mean.normal_()
    vae.latents_std.uniform_(0.5, 2)
    network = diffusers.LTXVideoTransformer3DModel(**NETWORK, cross_attention_dim=32, caption_channels=16)
    return diffusers.LTXPipeline(diffusers.FlowMatchEulerDiscreteScheduler(), vae, t5(), tokenizer(), network)


def wan():
    settings = NETWORK | {"in_channels": 16, "out_channels": 16, "text_dim": 16, "ffn_dim": 32}
    return diffusers.WanPipeline(
        tokenizer(),
        transformers.UMT5EncoderModel(transformers.UMT5Config(**T5)),
        diffusers.AutoencoderKLWan(base_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1),
        diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True),
        diffusers.WanTransformer3DModel(**settings),
    )


def pipeline_folder(name):
    folder = ROOT / name
    if not folder.exists():
        with torch.random.fork_rng():
            torch.manual_seed(0)
            globals()[name]().save_pretrained(folder, max_shard_size="60KB" if name == "flux" else "1GB")
    return folder


def load_pipeline(name, **parts):
    pipe = diffusers.DiffusionPipeline.from_pretrained(pipeline_folder(name), **parts)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def blotches(seed, height, width):
    colours = np.random.RandomState(seed).randint(0, 256, (2, 2, 3), np.uint8)
    return Image.fromarray(colours).resize((width, height))


def mixed_dataset():
    """Four clips of four frames, and three images in two buckets. One caption is longer than the others."""
    config = ROOT / "datasets.json"
    if not config.exists():
        clips, stills = ROOT / "clips", ROOT / "stills"
        os.makedirs(clips), os.makedirs(stills)
        for index in range(4):
            write_video(clips / f"{index}.mp4", [blotches(4 * index + i, 64, 64) for i in range(4)], fps=2)
        rows = "".join(f'{index}.mp4,"a {WORDS[index + 1]} cat{" big" * 9 * index}"\n' for index in range(4))
        (clips / "metadata.csv").write_text("file_name,caption\n" + rows)
        for index, sides in enumerate([(40, 80), (90, 50), (30, 70)]):
            blotches(100 + index, *sides).save(stills / f"{index}.png")
            (stills / f"{index}.txt").write_text(f"a {WORDS[index + 1]} square")
        videos = {"dataset_type": "video", "id_token": "TEST", "video_resolution_buckets": [[4, 32, 64]]}
        images = {"reshape_mode": "resize_crop", "image_resolution_buckets": [[32, 64], [64, 32]]}
        entries = [{"data_root": str(clips), **videos}, {"data_root": str(stills), **images}]
        config.write_text(json.dumps({"datasets": entries}))
        squares = {"data_root": str(stills), "image_resolution_buckets": [[64, 64]]}
        (ROOT / "one_size.json").write_text(json.dumps({"datasets": [squares]}))
    return config


def diffusion_args(name, run_dir, overrides=None, **top_level):
    """Three fp32 steps of three samples, which two ranks cannot share evenly."""
    config = ROOT / "tiny.yaml"
    settings = {"model_id_or_path": pipeline_folder(name), "data.dataset_config": mixed_dataset()}
    if not config.exists():
        config.write_text(
            "data: {eval_fraction: 0.2}\nmax_steps: 3\npacks_per_step: 3\nlora: {rank: 4}\n"
            # A larger epsilon keeps Adam from magnifying the rounding in gradients that should be zero.
            "optim: {lr: 1e-2, eps: 1e-4}\nparam_dtype: float32\ncompile: false\ncheckpoint: false\n"
        )
    return TrainArgs.load(config, {**settings, "run_dir": run_dir, **(overrides or {}), **top_level})
