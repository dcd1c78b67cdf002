"""When the fallback runs, and that a kernel's failure costs one warning and nothing else."""

import gc
import json
import os
import shutil
import subprocess
import sys
import weakref
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

import mlx_optim as optim
from kernel_support import kernel_count, on_cpu_kernels
from mlx_optim.kernels import backend, cpu, executor
from mlx_optim.kernels.cpu import build
from mlx_optim.kernels.cpu.runtime import Runtime

pytestmark = [on_cpu_kernels, pytest.mark.usefixtures("compiled")]

X = np.array([1.0, -2.0, 3.0], np.float32)
CLIP = [optim.transforms.clip_by_global_norm(100.0)]


@pytest.fixture(autouse=True)
def _as_a_user_has_it(monkeypatch):
    monkeypatch.delenv("MLX_OPTIM_KERNELS", raising=False)
    monkeypatch.setattr(backend, "_reported", set())


def stepped(gradient, optimizer=None):
    model = [mx.ones(3), *(mx.ones(3) for _ in range(20))]
    (optimizer or optim.Sgd(0.5)).update(model, [gradient] * len(model))
    return model[-1]


@pytest.mark.parametrize(("value", "count"), [("0", 0), (" Off ", 0), ("1", 1), ("", 1)])
def test_the_switch(value, count, monkeypatch):
    monkeypatch.setenv("MLX_OPTIM_KERNELS", value)
    assert kernel_count(stepped(mx.array(X))) == count


def test_a_misspelt_switch_is_named(monkeypatch):
    monkeypatch.setenv("MLX_OPTIM_KERNELS", "nope")
    with pytest.raises(optim.BuildError, match="MLX_OPTIM_KERNELS must be true or false"):
        stepped(mx.array(X))


def test_disabling_compilation_disables_kernels():
    mx.disable_compile()
    assert kernel_count(stepped(mx.array(X))) == 0


def test_a_gradient_through_an_update():
    def loss(gradient):
        weight = stepped(gradient, optim.Sgd(0.5, transforms=CLIP))
        assert kernel_count(weight) == 0
        return mx.sum(mx.square(weight))

    np.testing.assert_allclose(mx.grad(loss)(mx.array(X)), -(1 - 0.5 * X))


@pytest.mark.parametrize("transformation", ["grad", "jvp", "vmap"])
def test_a_transformation_within_a_compiled_step(transformation):
    optimizer = optim.Sgd(0.5, transforms=CLIP)

    def squared(gradient):
        saved = dict(optimizer.state["_optim"])
        weight = stepped(gradient, optimizer)
        assert kernel_count(weight) > 0
        optimizer.state["_optim"].update(saved)
        return mx.square(weight)

    function, expected = {
        "grad": (mx.grad(lambda g: mx.sum(squared(g))), -(1 - 0.5 * X)),
        "jvp": (lambda g: mx.jvp(squared, [g], [mx.ones(3)])[1][0], -(1 - 0.5 * X)),
        "vmap": (lambda g: mx.vmap(squared)(mx.stack([g, -g]))[1], (1 + 0.5 * X) ** 2),
    }[transformation]
    compiled = mx.compile(function, optimizer.state, optimizer.state)
    np.testing.assert_allclose(compiled(mx.array(X)), expected)


@pytest.mark.parametrize("precision", ["bfloat16", "int8"])
@pytest.mark.parametrize("in_compiled_step", [False, True])
def test_a_gradient_passes_by_low_precision_slots(precision, in_compiled_step):
    optimizer = optim.Sgd(0.5, momentum=0.9, precision=precision)
    if not in_compiled_step:
        mx.disable_compile()

    def loss(x):
        model = {"a": mx.ones((256, 256)), "b": mx.ones((256, 256)), "c": mx.ones(33)}
        new = optimizer.apply_gradients({key: x * weight for key, weight in model.items()}, model)
        return sum(weight.sum() for weight in new.values())

    gradient = mx.compile(mx.grad(loss), optimizer.state, optimizer.state)
    assert gradient(mx.array(1.0)).item() == -0.5 * (2 * 256 * 256 + 33)


def test_an_exported_update_needs_nothing_of_ours(tmp_path):
    optimizer, path = optim.Sgd(0.5, transforms=CLIP), str(tmp_path / "step.mlxfn")
    mx.export_function(path, lambda gradient: stepped(gradient, optimizer), mx.zeros(3))
    np.testing.assert_allclose(mx.import_function(path)(mx.array(X))[0], 1 - 0.5 * X)


# Failures, each in a process of its own

PROGRAM = """
import gc
import weakref
import json, warnings, mlx.core as mx, mlx_optim as optim
from benchmarks.launches import launches
{before}
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    model = [mx.ones(3)]
    for momentum in (0.0, 0.5):
        optim.Sgd(0.25, momentum=momentum).update(model, [mx.ones(3)])
    kernels = launches(model)["GeneratedKernel"]
print(json.dumps([model[0].tolist(), kernels, [str(each.message) for each in caught]]))
"""


def start(cache, before="", **environment):
    return subprocess.Popen(
        [sys.executable, "-c", PROGRAM.format(before=before)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"XDG_CACHE_HOME": str(cache)} | environment,
        stdout=subprocess.PIPE,
    )


def outcome(process):
    """How many kernels ran, and the warnings. The weights must be right in any case."""
    weights, kernels, messages = json.loads(process.communicate()[0])
    assert (process.returncode, weights) == (0, [0.5] * 3)
    return kernels, messages


@pytest.fixture
def cache(tmp_path):
    """It has the runtime, which takes seconds to build, but no kernel."""
    (tmp_path / "mlx_optim").mkdir(mode=0o700)
    shutil.copy(build.runtime_library(), tmp_path / "mlx_optim")
    return tmp_path


def test_processes_that_start_together_share_one_private_cache(cache):
    assert list(map(outcome, [start(cache) for _ in range(3)])) == [(2, [])] * 3
    libraries = {path: path.stat() for path in (cache / "mlx_optim").glob("*.so")}
    assert [status.st_mode & 0o777 for status in libraries.values()] == [0o700] * 3
    assert outcome(start(cache)) == (2, [])
    assert all(path.stat().st_mtime_ns == was.st_mtime_ns for path, was in libraries.items())


def test_without_a_compiler(tmp_path):
    kernels, [message] = outcome(start(tmp_path, PATH=str(tmp_path)))
    assert kernels == 0 and "g++ is not installed" in message


def test_a_cache_that_others_can_write(cache):
    (cache / "mlx_optim").chmod(0o777)
    kernels, [message] = outcome(start(cache))
    assert kernels == 0 and "chmod 700" in message


def test_a_cache_that_cannot_be_made(tmp_path):
    (tmp_path / "file").touch()
    kernels, [message] = outcome(start(tmp_path / "file"))
    assert kernels == 0 and "XDG_CACHE_HOME" in message


def test_a_compiler_that_fails(cache):
    before = "from mlx_optim.kernels.cpu import runtime; runtime.source_of = lambda _: 'nonsense'"
    kernels, [message] = outcome(start(cache, before))
    assert kernels == 0 and "g++ failed" in message and "nonsense" in message


@pytest.mark.parametrize("damage", ["cut short", "one byte", "another's", "open to others"])
def test_a_damaged_library_is_never_loaded(damage, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def library(text):
        return build.cached([text], lambda path: path.write_text(text * 99))

    path, other = library("a"), library("b")
    sound = path.read_bytes()
    if damage == "open to others":
        path.chmod(0o777)
    else:
        changed = {"cut short": sound[:40], "one byte": b"x" + sound[1:]}
        path.write_bytes(changed.get(damage, other.read_bytes()))
    with pytest.warns(UserWarning, match="was damaged") as caught:
        assert library("a").read_bytes() == sound
    assert len(caught) == 1 and path.stat().st_mode & 0o777 == 0o700


def test_a_runtime_that_misreads_mlx_crashes_only_its_proof(tmp_path, monkeypatch):
    """The proof's process gets arrays whose C++ object is not where the runtime looks."""
    sound, run = build.runtime_library(), build.run
    misread = (
        "import runpy, types; from mlx_optim.kernels.cpu import runtime; "
        "runtime.object = types.SimpleNamespace(__basicsize__=8); "
        "runpy.run_module('mlx_optim.kernels.cpu.proof', run_name='__main__')"
    )

    def run_misreading(command, meaning, given=""):
        if command[0] != sys.executable:
            return shutil.copy(sound, command[-1])
        run([sys.executable, "-c", misread, command[-1]], meaning)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(build, "run", run_misreading)
    with pytest.warns(UserWarning, match=f"do not work with MLX {mx.__version__}"):
        assert isinstance(cpu.backend.__wrapped__(), str)
    assert not (tmp_path / "mlx_optim" / sound.name).exists()


def test_a_kernel_is_freed_once_no_optimizer_or_lazy_array_needs_it(monkeypatch):
    """Or a model that has a new shape at every step would leak one each time."""
    built, build = [], Runtime.build
    monkeypatch.setattr(
        Runtime, "build", lambda self, x: built.append(weakref.ref(x.on_fallback)) or build(self, x)
    )

    def is_freed():
        executor.executor_for.cache_clear()
        gc.collect()
        optim.Sgd(0.5).update([mx.ones(7)], [mx.ones(7)])  # a new kernel lets go of the dead
        return built[0]() is None

    optim.Sgd(0.5).update(model := [mx.ones(4321)], [mx.ones(4321)])
    assert not is_freed()
    assert model[0].sum().item() == 4321 / 2
    mx.synchronize()
    assert is_freed()
