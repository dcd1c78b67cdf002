"""What goes wrong only on a GPU, emulated wherever the tests run."""

import re
from collections import Counter
from functools import partial

import mlx.core as mx
import mlx.optimizers
import numpy as np
import pytest

import mlx_optim as optim
from benchmarks.launches import dot_graph
from mlx_optim.distributed.collectives import Collectives
from mlx_optim.rules import Decay
from reference import run_reference
from support import build, gradient_stream, tensors, train

pytestmark = pytest.mark.usefixtures("uncompiled")


@pytest.fixture
def tf32(monkeypatch):
    """Products whose factors keep 11 significant bits."""

    def short(x):
        return ((x.view(mx.uint32) + (1 << 12)) >> 13 << 13).view(mx.float32)

    matmul, addmm = mx.matmul, mx.addmm
    monkeypatch.setattr(mx.array, "__matmul__", lambda a, b: matmul(short(a), short(b)))
    monkeypatch.setattr(mx, "addmm", lambda c, a, b, **k: addmm(c, short(a), short(b), **k))


@pytest.mark.parametrize("rank", [1, 4, 16])
@pytest.mark.parametrize("noise", [1e-2, 1e-3])
def test_muon_under_tf32_is_as_accurate_as_mlxs(rank, noise, tf32):
    parts = tensors(rank, {"left": (16, rank), "right": (rank, 512), "noise": (16, 512)})
    gradient = {"w": mx.matmul(parts["left"], parts["right"]) + noise * parts["noise"]}
    start = {"w": mx.zeros((16, 512))}
    expected = run_reference("Muon", {"lr": 1.0}, start, [gradient])["w"]
    ours, theirs = (
        np.linalg.norm(train(optimizer, dict(start), [gradient])["w"] - expected)
        for optimizer in (optim.Muon(1.0), mlx.optimizers.Muon(1.0))
    )
    assert theirs > 1e-5 * np.linalg.norm(expected)  # the emulation is at work
    assert ours < 1.5 * theirs


@pytest.mark.parametrize("beta", [0.0, 0.3, 0.9, 0.999, 0.9999, 0.999999])
def test_bias_correction_is_exact_with_metals_fast_logarithm(beta, monkeypatch):
    def fast_log1p(x):  # as MLX defines it for Metal, over a `log` that is off by 2⁻²¹
        return x * (mx.log(1 + x) + 2.0**-21) / ((1 + x) - 1)

    monkeypatch.setattr(mx, "log1p", fast_log1p)
    for t in (1, 100, 10_000):
        bias = Decay(mx.array(beta), mx.array(1 - beta)).bias(mx.array(float(t)))
        assert bias.item() == pytest.approx(1 - beta**t, rel=1e-6)


@pytest.mark.parametrize("guard", [False, True])
@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16], ids=str)
def test_nothing_on_the_gpu_waits_for_soaps_factorizations(guard, dtype, monkeypatch):
    """A stream of its own plays the CPU, and all that follows a factorization must be on it."""
    shapes, cpu, made_on_cpu = {"square": (6, 6), "wide": (3, 5)}, mx.new_stream(mx.cpu), []
    optimizer = build("SOAP", skip_nonfinite=guard, precondition_frequency=1)
    model, current_stream = tensors(0, shapes, dtype), partial(mx.default_stream, mx.cpu)
    monkeypatch.setattr(mx, "cpu", cpu)

    def noting(function):
        def noted(*args, **options):
            result = function(*args, **options)
            if (options.get("stream") or current_stream()) == cpu:
                made_on_cpu.append(result)
            return result

        return noted

    for owner, name in (
        (mx, "where"),
        (mx, "transpose"),
        (mx, "stop_gradient"),
        (mx.array, "__getitem__"),
    ):
        monkeypatch.setattr(owner, name, noting(getattr(owner, name)))
    for gradients in gradient_stream(3, shapes):
        optimizer.update(model, gradients)
        following = after_factorizations(model, optimizer.state)
        on_cpu = after_factorizations(made_on_cpu)
        # `mx.depends` takes the stream of its first argument, which is the transpose.
        assert on_cpu and following == on_cpu + Counter(Depends=1)
        assert made_on_cpu[-1].shape == shapes["square"]
        mx.eval(model, optimizer.state)
        made_on_cpu.clear()


def after_factorizations(*trees):
    """The operations that depend on a factorization, by name."""
    graph = dot_graph(*trees)
    names = dict(re.findall(r'(\d+) \[label ="([^"]+)"', graph))
    edges = re.findall(r'^"?(\w+)"? -> "?(\w+)"?$', graph, flags=re.MULTILINE)
    sources = {node for node, name in names.items() if name in ("QRF", "Eigh")}
    reached = set(sources)
    while more := {end for start, end in edges if start in reached} - reached:
        reached |= more
    return Counter(names[node] for node in (reached - sources) & names.keys())


def test_a_sharded_save_waits_for_other_ranks_on_the_host(monkeypatch):
    """Each collective must be evaluated by itself, before anything is built on it."""
    waiting = []

    def collective(array, group):
        assert not waiting
        waiting.append(array + 0)
        return waiting[0]

    def evaluate(*arrays):
        if waiting:
            assert len(arrays) == 1 and arrays[0] is waiting.pop()

    monkeypatch.setattr(mx.distributed, "all_gather", collective)
    monkeypatch.setattr(mx.distributed, "all_sum", collective)
    monkeypatch.setattr(mx, "eval", evaluate)
    collectives = Collectives(mx.distributed.init())
    assert collectives.exchange({"a": 1}) == [{"a": 1}]
    assert collectives.broadcast(mx.arange(3.0), source=0).tolist() == [0, 1, 2]
    assert not waiting
