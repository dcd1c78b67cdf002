"""Each test names one thing that MLX does without promising it."""

import subprocess
import sys

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers
import pytest
from mlx.utils import tree_flatten

import mlx_optim as optim
from benchmarks.launches import launches
from mlx_optim.quirks import fusion, private, tracing
from mlx_optim.quirks.capture import Captured, next_revision
from mlx_optim.quirks.random import current_key, seed_for
from mlx_optim.quirks.tracing import arguments_of, records_of

pytestmark = pytest.mark.usefixtures("compiled")


def seen_within(transform, probe):
    seen = []
    transform(lambda x: seen.append(probe(x)) or x.sum())(mx.ones(1))
    return seen[0]


def exporting(function):
    return lambda x: records_of(function, x)


def test_a_compiled_function_is_inlined_when_it_is_given_a_tracer():
    assert seen_within(mx.compile, tracing.is_traced) and seen_within(mx.grad, tracing.is_traced)
    assert not seen_within(mx.compile, lambda _: tracing.is_traced(mx.ones(1)))


def test_a_placeholder_cannot_be_evaluated_but_a_tracer_of_grad_can():
    assert seen_within(mx.compile, tracing.is_placeholder)
    assert not seen_within(mx.grad, tracing.is_placeholder)


def test_with_compilation_off_a_compiled_function_always_runs_in_python():
    assert tracing.is_compiling_on()
    mx.disable_compile()
    assert not tracing.is_compiling_on()


@pytest.mark.parametrize("transform", [mx.compile, mx.grad, mx.vmap, exporting])
def test_a_stray_tracer_counts_as_traced_during_any_transformation(transform):
    assert not tracing.is_transforming()
    assert seen_within(transform, lambda _: tracing.is_transforming())


@pytest.mark.parametrize("verdict", [True, False])
def test_probes_that_no_longer_work_stop_the_first_optimizer(verdict, monkeypatch):
    monkeypatch.setattr(tracing, "_runs_in_python", lambda _: verdict)
    monkeypatch.setattr(tracing, "_probes_work", tracing._probes_work.__wrapped__)
    with pytest.raises(RuntimeError, match="cannot tell when this version of MLX is compiling"):
        optim.Sgd(0.1)


def test_the_probes_work_as_the_first_thing_that_a_process_does():
    program = "import mlx_optim; print(mlx_optim.Sgd(0.5).lr)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "0.5\n"


def test_compile_reads_a_dict_directly_and_tree_flatten_asks_for_its_items():
    state = {"hidden": Captured(x=mx.array(1))}
    read = mx.compile(lambda: state["hidden"]["x"], inputs=state)
    read()
    state["hidden"]["x"] = mx.array(2)
    assert read().item() == 2 and tree_flatten(state) == []


def test_captured_arrays_are_matched_by_position():
    state = {"a": mx.array(1), "b": mx.array(2)}
    read = mx.compile(lambda: state["a"], inputs=state)
    read()
    state["a"] = state.pop("a")
    assert read().item() == 2


def test_a_captured_array_of_a_new_shape_is_traced_again():
    state, traces = [next_revision()], []
    step = mx.compile(lambda: traces.append(1) or mx.array(0), inputs=state)
    step(), step()
    state[0] = next_revision(state[0])
    step()
    assert len(traces) == 2


def test_a_result_joins_the_kernel_of_one_that_depends_on_it():
    def kernels(join):
        def both(x):
            first = mx.exp(x) + x
            return join(mx.sin(x) * x, [first]), first

        return launches(mx.compile(both)(mx.array([1.0, 2.0]))).total()

    assert (kernels(lambda last, _: last), kernels(fusion.together)) == (2, 1)


def test_a_view_ends_a_kernel():
    def kernels(between):
        return launches(mx.compile(lambda x: mx.sin(between(x * x)))(mx.array([1.0, 2.0]))).total()

    assert (kernels(lambda x: x), kernels(fusion.boundary)) == (1, 2)


def test_export_hands_over_primitives_with_their_arguments():
    records = records_of(mx.log2, mx.ones(2))
    assert [r["name"] for r in records if r["type"] == "primitive"] == ["Log"]
    assert len({str(arguments_of(f, mx.float32)) for f in (mx.log, mx.log2, mx.log10)}) == 3


def test_a_seed_restores_any_random_state():
    mx.random.normal()
    seed, following = seed_for(current_key()), mx.random.normal()
    mx.random.seed(seed)
    assert mx.random.normal() == following


def test_a_module_keeps_its_frozen_names_in_a_set():
    layer = nn.Linear(2, 2)
    private.frozen_names(layer).add("bias")
    assert list(layer.trainable_parameters()) == ["weight"]


def test_we_know_every_private_method_of_mlx_s_optimizers():
    classes = [x for x in vars(mlx.optimizers).values() if hasattr(x, "apply_gradients")]
    names = {n for cls in classes for n, x in vars(cls).items() if callable(x) and n[0] == "_"}
    known = {*private.OPTIMIZER_ARITHMETIC, private.MULTI_OPTIMIZER_ROUTING, "_maybe_schedule"}
    assert {name for name in names if not name.startswith("__")} == known
