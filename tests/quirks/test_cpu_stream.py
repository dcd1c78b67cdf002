"""A kernel that `mx.compile` fuses on the CPU's stream needs g++, which a Mac may not have."""

import re

import mlx.core as mx
import pytest

import mlx_optim as optim
from benchmarks.launches import dot_graph


def primitives_after(names, output):
    graph = dot_graph(output)
    labels = dict(re.findall(r'(\d+) \[label ="([^"]+)"', graph))
    edges = re.findall(r'^"?(\w+)"? -> "?(\w+)"?$', graph, flags=re.MULTILINE)
    reached = {node for node, label in labels.items() if label in names}
    while more := {end for start, end in edges if start in reached} - reached:
        reached |= more
    return {labels[node] for node in reached & labels.keys()}


@pytest.mark.parametrize("skip_nonfinite", [False, True])
def test_nothing_is_fused_after_soap_s_factorizations(skip_nonfinite, compiled):
    model, optimizer = {"w": mx.ones((4, 3))}, optim.SOAP(0.1, skip_nonfinite=skip_nonfinite)
    optimizer.update(model, {"w": mx.ones((4, 3))})
    primitives = primitives_after({"Eigh", "QRF"}, optimizer.state["w"]["basis0"])
    assert "Select" in primitives and not any(x.startswith("Compiled") for x in primitives)
