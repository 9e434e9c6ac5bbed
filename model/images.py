"""What a batch's images change in the decoder: embeddings, rotary positions, and which tokens are seen."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from torch import Tensor

from .args import ModelArgs
from .attention import Images, Layout, TwoWay, branches, to_device


class ImageTokens(NamedTuple):
    """The image tokens of a batch, on the host. Each field has an entry for each of them."""

    places: np.ndarray  # its index in the batch
    numbers: np.ndarray  # its index in its image
    grids: np.ndarray  # its image's rows and columns
    rows: Tensor  # the vision tower's output for it


def with_images(
    tokens: np.ndarray,
    positions: np.ndarray,
    found: ImageTokens,
    args: ModelArgs,
    lay_out: Callable[[TwoWay | None], Layout],
) -> tuple[Tensor, Layout]:
    """The tokens with only ids of the vocabulary, and their layout. An image's ids must be consecutive."""
    is_image = np.zeros(len(tokens), bool)
    is_image[found.places] = True
    two_way = (
        TwoWay(args.two_way_layers, _lasts(tokens, positions, is_image)) if args.two_way_layers else None
    )
    layout = lay_out(two_way)
    device = layout.positions.device

    cells = np.zeros((len(tokens), 2), np.int64)
    if args.mrope_pairs:
        cells[found.places] = np.transpose(np.divmod(found.numbers, found.grids[:, 1]))
        layout = replace(layout, positions=to_device(_rotary_positions(positions, found), device))

    own_rows = found.rows.pin_memory() if device.type == "cuda" else found.rows
    rows = own_rows.new_zeros(len(tokens), args.dim, device=device)
    rows[to_device(found.places, device)] = own_rows.to(device, non_blocking=True)
    images = Images(to_device(is_image[:, None], device), rows, to_device(cells, device))
    return to_device(np.where(is_image, args.image_stand_in, tokens), device), replace(layout, images=images)


def _lasts(tokens: np.ndarray, positions: np.ndarray, is_image: np.ndarray) -> np.ndarray:
    """For each token, the index of its image's last token. For text, its own index."""
    goes_on = is_image[:-1] & (np.diff(tokens) == 1) & (np.diff(positions) == 1)
    ends = np.flatnonzero(np.append(~goes_on, True))
    return ends[ends.searchsorted(np.arange(len(tokens)))]


def _rotary_positions(positions: np.ndarray, found: ImageTokens) -> np.ndarray:
    """M-RoPE: an image's tokens all have the first one's position, and its length is its longer side."""
    steps = np.ones(len(positions), np.int64)  # how far the position moves after each token
    is_last = found.numbers == found.grids.prod(1) - 1
    steps[found.places] = np.where(is_last, found.grids.max(1), 0)
    rotary = np.empty_like(steps)
    for _, path in branches(positions):
        rotary[path] = steps[path].cumsum() - steps[path]
    return rotary
