"""The temporary arrays of a convolution, after `conv.cpp` in MLX's CPU and Metal back ends."""

import math
from dataclasses import dataclass

from mlx_optim.memory.graph import Array, Node


@dataclass(frozen=True)
class Convolution:
    """The input, the weight and the output all have their channels last."""

    input: Array
    weight: Array
    output: Array
    strides: list[int]
    padding_before: list[int]
    padding_after: list[int]
    kernel_dilation: list[int]
    input_dilation: list[int]
    groups: int
    flip: bool

    @classmethod
    def of(cls, node: Node) -> "Convolution":
        return cls(node.inputs[0], node.inputs[1], node.outputs[0], *node.arguments)

    @property
    def kernel(self) -> tuple[int, ...]:
        return self.weight.shape[1:-1]

    @property
    def positions(self) -> int:
        return math.prod(self.output.shape[:-1])

    @property
    def patches(self) -> int:
        """The elements of the input once it is unfolded for a matrix product."""
        return self.positions * math.prod(self.kernel) * self.input.shape[-1]

    @property
    def padded_shape(self) -> list[int]:
        batch, *lengths, channels = self.input.shape
        return [batch, *map(sum, zip(lengths, self.padding_before, self.padding_after)), channels]


def cpu_workspace(node: Node, are_row_major: list[bool]) -> list[Array]:
    """The CPU unfolds the input in float32. Its loops for the other cases need no memory."""
    conv = Convolution.of(node)
    is_dilated = max(*conv.kernel_dilation, *conv.input_dilation) > 1
    if is_dilated or (conv.groups > 1 and (len(conv.kernel) > 1 or conv.flip)):
        return []
    sizes, is_half = [math.prod(conv.padded_shape), conv.patches], conv.output.itemsize != 4
    if is_half or conv.groups > 1 or not are_row_major[1]:
        sizes.append(conv.weight.size)
    if conv.flip:
        sizes.append(conv.weight.size)
    if is_half:
        sizes.append(conv.output.size)
    return [Array((size,), 4) for size in sizes]


def metal_workspace(node: Node, are_row_major: list[bool]) -> list[Array]:
    copies = [x.size for x, is_row_major in zip(node.inputs, are_row_major) if not is_row_major]
    conv = Convolution.of(node)
    return [Array((size,), conv.output.itemsize) for size in copies + _metal_sizes(conv)]


def _metal_sizes(conv: Convolution) -> list[int]:
    """Metal's kernels need no memory if the channels are multiples of 16, or very few."""
    axes, inputs, outputs = len(conv.kernel), conv.weight.shape[-1], conv.weight.shape[0]
    per_group, is_dense = outputs // conv.groups, max(conv.input_dilation) == 1
    are_outputs_aligned = per_group <= 16 or per_group % 16 == 0
    is_aligned = are_outputs_aligned and (inputs % 16 == 0 or (inputs <= 4 and axes < 3))
    if axes == 2 and _is_winograd(conv):
        batch, height, width, _ = conv.padded_shape
        down, across = math.ceil((height - 2) / 6), math.ceil((width - 2) / 6)
        tiles, padded = 64 * batch * down * across, batch * (6 * down + 2) * (6 * across + 2)
        return [64 * inputs * outputs, padded * inputs, tiles * inputs, tiles * outputs]
    if is_dense and is_aligned:
        is_by_frame = axes == 3 and conv.input.shape[0] == 1 and conv.padding_before[0] == 0
        return [conv.output.size] * conv.kernel[0] if is_by_frame else []
    if conv.groups > 1:
        return [conv.patches, conv.weight.size]
    widened = [_with_aligned_channels(conv.input), _with_aligned_channels(conv.weight)]
    if axes == 3 and is_dense:
        return [*widened, _with_aligned_channels(conv.output) - conv.output.size]
    if axes == 2 and conv.positions >= 256:
        is_widened = is_dense and max(conv.strides) == 1 and math.prod(conv.kernel) >= 9
        return widened if is_widened and are_outputs_aligned else []
    return [] if axes == 2 and inputs % 16 == outputs % 16 == 0 else [conv.patches]


def _is_winograd(conv: Convolution) -> bool:
    inputs, outputs = conv.input.shape[-1], conv.output.shape[-1]
    return (
        (conv.kernel, conv.groups, conv.flip) == ((3, 3), 1, False)
        and max(*conv.strides, *conv.kernel_dilation, *conv.input_dilation) == 1
        and inputs % 32 == outputs % 32 == 0
        and inputs + outputs >= 256
        and conv.input.size // inputs >= 4096
    )


def _with_aligned_channels(array: Array) -> int:
    return math.prod(array.shape[:-1]) * 16 * math.ceil(array.shape[-1] / 16)
