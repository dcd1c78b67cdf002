"""Counts kernel launches in a lazy graph. MLX fuses alike for Metal, CUDA and the CPU."""

import io
import re
from collections import Counter

import mlx.core as mx
from mlx.utils import tree_flatten

# These only describe memory that is already there.
VIEWS = {
    "AsStrided", "Broadcast", "Depends", "ExpandDims", "Flatten", "Reshape", "Slice", "Split",
    "Squeeze", "StopGradient", "Transpose", "Unflatten", "Unpack", "View",
}  # fmt: skip


def dot_graph(*trees):
    graph = io.StringIO()
    mx.export_to_dot(
        graph, *(leaf for _, leaf in tree_flatten(trees) if isinstance(leaf, mx.array))
    )
    return graph.getvalue()


def launches(*trees):
    """The launches that evaluating these trees would take, by primitive.

    A concatenate counts once for each input, since it copies each with a launch of its own.
    """
    graph = dot_graph(*trees)
    inputs = Counter(re.findall(r'^"\w+" -> (\d+)$', graph, flags=re.MULTILINE))
    counts = Counter()
    # Calls of one compiled function share their node numbers, so `pop` counts the inputs once.
    for node, name in re.findall(r'(\d+) \[label ="([^"]+)"', graph):
        if name.split()[0] not in VIEWS:
            counts[name] += inputs.pop(node, 0) if name == "Concatenate" else 1
    return counts
