"""`decode_image` and `scale_image`: from a photo's file to a model's input."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
from pydantic import Field, FiniteFloat

from headrace.pipeline.cores import cpu_count
from headrace.pipeline.op import Batch, Op, Types, register, require_type
from headrace.pipeline.ops.tensor_op import Graph, Known, TensorOp, cast, constant
from headrace.pipeline.versions.resources import Resources
from headrace.schemas.columns import Array, Columns, ColumnType
from headrace.schemas.errors import Code

_Side = Annotated[int, Field(ge=1, le=8192)]


@dataclass(frozen=True)
class DecodeImageConfig:
    #: The shorter side, or the height and the width.
    resize: _Side | tuple[_Side, _Side] | None = None
    crop: _Side | tuple[_Side, _Side] | None = None
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos"] = "bilinear"
    #: Where a crop can't be centred exactly: as torchvision and timm place it, or as transformers does.
    centering: Literal["round", "floor"] = "round"
    # Pillow warns from 89 million.
    max_pixels: Annotated[int, Field(ge=1, le=89_000_000)] = 64_000_000

    def __post_init__(self) -> None:
        if not self.crop and not isinstance(self.resize, tuple):
            raise ValueError("images must come out alike: give crop, or resize as [HEIGHT, WIDTH]")
        if self.resize and (np.array(self.resize) < self.size).any():
            raise ValueError("crop is larger than resize")

    @property
    def size(self) -> tuple[int, int]:
        last = self.crop or self.resize or 0
        return last if isinstance(last, tuple) else (last, last)

    def resized(self, height: int, width: int) -> tuple[int, int]:
        """With no `resize`, to the smallest size that covers the crop. Sizes round as in torchvision."""
        if isinstance(self.resize, tuple):
            return self.resize
        rows, columns = (self.resize, self.resize) if self.resize else self.size
        if rows * width >= columns * height:
            return rows, rows * width // height
        return columns * height // width, columns


@register("decode_image")
class DecodeImage(Op[DecodeImageConfig]):
    """Gives RGB bytes, which take a quarter of floats' room on their way to the GPU."""

    inputs = ("image",)

    def output_types(self, inputs: Types, resources: Resources) -> Types:
        require_type(inputs, "image", "bytes")
        return {"y": ColumnType("uint8", (*self.config.size, 3))}

    def setup(self, resources: Resources) -> None:
        from headrace.pipeline.ops.image_files import silence_pillow

        silence_pillow()
        # Pillow lets go of the interpreter while it decodes and resizes.
        self._pool = ThreadPoolExecutor(cpu_count(), "decode_image")

    def teardown(self) -> None:
        self._pool.shutdown()

    def process(self, batch: Batch) -> Columns:
        pixels = np.zeros((batch.rows, *self.config.size, 3), np.uint8)
        for row, problem in enumerate(
            (self._pool.map if batch.rows > 1 else map)(self._decode, batch["image"], pixels)
        ):
            if problem:
                batch.fail(row, *problem)
        return {"y": pixels}

    def _decode(self, content: bytes, out: Array) -> tuple[Code, str] | None:
        from PIL import Image

        from headrace.pipeline.ops.image_files import ImageError, read_rgb

        try:
            image = read_rgb(content, self.config.max_pixels)
        except ImageError as error:
            return error.code, str(error)
        (height, width), (rows, columns) = self.config.resized(image.height, image.width), self.config.size
        whole = round if self.config.centering == "round" else int
        top, left = whole((height - rows) / 2), whole((width - columns) / 2)
        # Only the crop is resampled, so a long, thin image costs no more than any other.
        down, across = image.height / height, image.width / width
        box = (
            left * across,
            top * down,
            min((left + columns) * across, image.width),
            min((top + rows) * down, image.height),
        )
        out[:] = image.resize((columns, rows), Image.Resampling[self.config.interpolation.upper()], box)
        return None


@dataclass(frozen=True)
class ScaleImageConfig:
    mean: FiniteFloat | tuple[FiniteFloat, ...] = 0.0
    std: FiniteFloat | tuple[FiniteFloat, ...] = 1.0
    divisor: Annotated[FiniteFloat, Field(gt=0)] = 255
    channels_first: bool = True


@register("scale_image")
class ScaleImage(TensorOp[ScaleImageConfig]):
    """(x / divisor - mean) / std"""

    inputs = ("x",)
    widens = True

    def graph(self, inputs: Known) -> Graph:
        x, config = inputs["x"], self.config
        if len(x.shape) != 3 or x.varies:
            raise ValueError(f'"x" must be [height, width, channels], but is {x}')
        mean, std = np.atleast_1d(config.mean), np.atleast_1d(config.std)
        if {len(mean), len(std)} - {1, x.shape[2]} or not std.all():
            raise ValueError(f"mean and std are each one number or {x.shape[2]}, and std is not zero")
        order = (2, 0, 1) if config.channels_first else (0, 1, 2)
        along_channels = (-1, 1, 1) if config.channels_first else (-1,)
        # TensorRT can do nothing with bytes but cast them.
        body = f"""
            X = {cast("x", "float32")}
            laid = Transpose<perm = {[0, *(axis + 1 for axis in order)]}>(X)
            factor = {constant((1 / (config.divisor * std)).reshape(along_channels), "float32")}
            shift = {constant((-mean / std).reshape(along_channels), "float32")}
            scaled = Mul(laid, factor)
            y = Add(scaled, shift)
        """
        return {"y": ColumnType("float32", tuple(x.shape[axis] for axis in order))}, body
