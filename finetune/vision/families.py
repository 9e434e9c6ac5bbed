"""How each family sizes an image, and the tokens that it writes for one.

This repeats the arithmetic of transformers' processors, so that tokenising needs no pixels. The tower
checks the count of each image's rows against it.
"""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

from finetune.vision.pictures import ImageError

Fields = dict[str, Any]
Grid = tuple[int, int]  # rows and columns


class Sizing:
    """`settings` are the image processor's, and `outer` those of the processor that holds it."""

    processor: ClassVar[str]  # the image processor's class in transformers
    marker: ClassVar[str]  # what the chat template writes for an image
    around_marker: ClassVar[tuple[str, str]] = ("", "")  # the template's own tokens before and after it
    placeholder: ClassVar[str]  # the token that stands for each of the tower's rows
    tower_inputs: ClassVar[tuple[str, ...]]  # the processor's outputs that `get_image_features` takes
    scales_up: ClassVar[bool] = True  # whether a small image is enlarged to the size limit

    size: int  # the size limit now, as a value of `data.image_size`
    sizes: Sequence[int]  # the values that it may have, ascending
    patches_per_token: int
    token_range: tuple[int, int] | None = None  # an image's fewest and most tokens, if its area decides them

    def __init__(self, settings: Fields, outer: Fields) -> None:
        self.settings = settings
        self.outer = outer
        self.options: Fields = {}  # what the outer processor adds to each call of the image processor
        self.read()

    def read(self) -> None:
        raise NotImplementedError

    def limit(self, size: int) -> Fields:
        """The settings that make `size` the limit."""
        return {"size": {"longest_edge": size}}

    def grid(self, width: int, height: int) -> Grid:
        raise NotImplementedError

    def tokens(self, grid: Grid) -> int:
        return grid[0] * grid[1]

    def tokens_per_tile(self, grid: Grid) -> int:
        """How many of the tokens come from one pass of the tower."""
        return self.tokens(grid)

    def text(self, grid: Grid) -> str:
        """What replaces the marker."""
        return self.placeholder * self.tokens(grid)


class SmolVLM(Sizing):
    """The grid is of square tiles. A copy of the whole image, one tile in size, follows them."""

    processor = "Idefics3ImageProcessorPil"
    marker = placeholder = "<image>"
    tower_inputs = ("pixel_values", "pixel_attention_mask")
    patches_per_token = 16

    def read(self) -> None:
        self.tile = self.settings["max_image_size"]["longest_edge"]
        is_tiled = self.settings.get("do_image_splitting", True)
        self.size = self.settings["size"]["longest_edge"] if is_tiled else self.tile
        self.sizes = range(self.tile, (4 if is_tiled else 1) * self.tile + 1, self.tile)
        self.per_tile = self.outer.get("image_seq_len", 169)

    def grid(self, width: int, height: int) -> Grid:
        aspect = width / height
        short = int(self.size / aspect if width >= height else self.size * aspect)
        along, across = (math.ceil(side / self.tile) for side in (self.size, max(short + short % 2, 1)))
        return (across, along) if width >= height else (along, across)

    def tokens(self, grid: Grid) -> int:
        return self.per_tile * (1 if grid == (1, 1) else grid[0] * grid[1] + 1)

    def tokens_per_tile(self, grid: Grid) -> int:
        return self.per_tile

    def text(self, grid: Grid) -> str:
        edge, tile = "<fake_token_around_image>", self.placeholder * self.per_tile
        whole = f"{edge}<global-img>{tile}{edge}"
        if grid == (1, 1):
            return whole
        rows, columns = (range(1, count + 1) for count in grid)
        lines = ("".join(f"{edge}<row_{row}_col_{column}>{tile}" for column in columns) for row in rows)
        return "\n".join(lines) + "\n\n" + whole


class Ministral(Sizing):
    processor = "PixtralImageProcessorPil"
    marker = placeholder = "[IMG]"
    tower_inputs = ("pixel_values", "image_sizes")
    scales_up = False

    def read(self) -> None:
        merged = self.outer.get("spatial_merge_size", 1)
        self.cell = self.outer.get("patch_size", 16) * merged
        self.size = self.settings["size"]["longest_edge"]
        self.sizes = range(2 * self.cell, max(self.size, 1540) + 1)  # an export may have a lower `size`
        self.patches_per_token = merged**2
        self.options = {"patch_size": self.cell}
        self.token_range = 1, math.ceil(self.size / self.cell) ** 2

    def grid(self, width: int, height: int) -> Grid:
        shrink = max(width / self.size, height / self.size, 1)
        rows, columns = (math.ceil(math.floor(side / shrink) / self.cell) for side in (height, width))
        return rows, columns

    def text(self, grid: Grid) -> str:
        return "[IMG_BREAK]".join([self.placeholder * grid[1]] * grid[0]) + "[IMG_END]"


class Qwen(Sizing):
    """The limit is on the area: `size` squared."""

    processor = "Qwen2VLImageProcessorPil"
    marker = placeholder = "<|image_pad|>"
    around_marker = ("<|vision_start|>", "<|vision_end|>")
    tower_inputs = ("pixel_values", "image_grid_thw")
    scales_up = False
    MAX_ASPECT = 200

    def read(self) -> None:
        settings = self.settings
        merged = settings.get("merge_size", 2)
        self.cell = settings["patch_size"] * merged
        self.least = settings.get("min_pixels") or settings["size"]["shortest_edge"]  # both are areas
        self.most = settings.get("max_pixels") or settings["size"]["longest_edge"]
        self.size = math.isqrt(self.most)
        self.token_range = math.ceil(self.least / self.cell**2), math.ceil(self.most / self.cell**2)
        self.sizes = range(math.ceil(self.least**0.5), max(self.size, 4096) + 1)
        self.patches_per_token = merged**2

    def limit(self, size: int) -> Fields:
        older = {"max_pixels": size**2} if "max_pixels" in self.settings else {}
        return {"size": {"shortest_edge": self.least, "longest_edge": size**2}} | older

    def grid(self, width: int, height: int) -> Grid:
        sides = height, width
        if max(sides) / min(sides) > self.MAX_ASPECT:
            raise ImageError(f"The image is over {self.MAX_ASPECT} times as long as it is wide. Crop it.")
        rows, columns = (round(side / self.cell) for side in sides)
        area = rows * columns * self.cell**2
        if area > self.most:
            shrink = math.sqrt(height * width / self.most)
            rows, columns = (max(math.floor(side / shrink / self.cell), 1) for side in sides)
        elif area < self.least:
            growth = math.sqrt(self.least / (height * width))
            rows, columns = (math.ceil(side * growth / self.cell) for side in sides)
        return rows, columns


class Gemma3(Sizing):
    """Every image is squashed to one square."""

    processor = "Gemma3ImageProcessorPil"
    marker, placeholder = "<start_of_image>", "<image_soft_token>"
    tower_inputs = ("pixel_values",)
    patches_per_token = 16

    def read(self) -> None:
        self.size = self.settings["size"]["height"]
        self.sizes = [self.size]
        self.side = math.isqrt(self.outer.get("image_seq_length", 256))
        self.options = {"do_pan_and_scan": False}

    def grid(self, width: int, height: int) -> Grid:
        return self.side, self.side

    def text(self, grid: Grid) -> str:
        return f"\n\n{self.marker}{super().text(grid)}<end_of_image>\n\n"


class Gemma4(Sizing):
    """Every image is scaled to a budget of tokens. A size is the side of a square with that budget's area."""

    processor = "Gemma4ImageProcessorPil"
    marker = placeholder = "<|image|>"
    tower_inputs = ("pixel_values", "image_position_ids")
    BUDGETS = (70, 140, 280, 560, 1120)

    def read(self) -> None:
        pooled = self.settings.get("pooling_kernel_size", 3)
        self.cell = self.settings.get("patch_size", 16) * pooled
        self.budget = self.settings.get("max_soft_tokens", 280)
        self.sizes = [round(self.cell * budget**0.5) for budget in self.BUDGETS]
        self.size = self.sizes[self.BUDGETS.index(self.budget)]
        self.patches_per_token = pooled**2
        self.token_range = self.budget * 5 // 6, self.budget  # both sides are rounded down to whole cells

    def limit(self, size: int) -> Fields:
        return {"max_soft_tokens": self.BUDGETS[self.sizes.index(size)]}

    def grid(self, width: int, height: int) -> Grid:
        growth = math.sqrt(self.budget * self.cell**2 / (height * width))
        rows, columns = (math.floor(growth * side / self.cell) for side in (height, width))
        if not rows:
            return 1, min(width // height, self.budget)
        if not columns:
            return min(height // width, self.budget), 1
        return rows, columns

    def text(self, grid: Grid) -> str:
        return f"<|image>{super().text(grid)}<image|>"


# By the `model_type` of the whole model.
SIZINGS: dict[str, type[Sizing]] = {
    "idefics3": SmolVLM,
    "mistral3": Ministral,
    "qwen3_5": Qwen,
    "qwen3_5_moe": Qwen,
    "gemma3": Gemma3,
    "gemma4": Gemma4,
}
