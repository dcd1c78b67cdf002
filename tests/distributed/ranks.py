"""What each rank of `test_sharded.py` runs, and what one process runs to compare with."""

import os
import pickle
import sys
from pathlib import Path
from unittest.mock import patch

import mlx.core as mx

import mlx_optim as optim
from mlx_optim.distributed import Sharded
from mlx_optim.kernels import paths
from support import REDUCING, RULES, as_numpy, build, stepper, tensors

BLOCK = {"up": (6, 4), "down": (4, 6), "bias": (4,)}
SHAPES = {f"block{i}.{name}": shape for i in range(6) for name, shape in BLOCK.items()}
SMALL = {"a": (3, 3), "b": (3,), "c": (), "d": (2, 2)}
HAS_KERNELS = sys.platform == "linux" and mx.default_device() == mx.cpu
CLIPPED = {"transforms": [optim.transforms.clip_by_global_norm(1.0)], "skip_nonfinite": True}


def gradients(step, shapes, ranks, rank):
    """One rank's gradients, or with `rank=None` their mean. The last rank's third are NaN."""
    if rank is None:
        every = [gradients(step, shapes, ranks, each) for each in range(ranks)]
        return {key: sum(g[key] for g in every) / ranks for key in shapes}
    pull, noise = tensors(99, shapes), tensors(1000 * step + rank + 1, shapes)
    own = {key: pull[key] + 0.5 * noise[key] for key in shapes}
    if step == 2 and rank == ranks - 1:
        own[next(iter(shapes))] *= mx.nan
    return own


def exact_gradients(step, shapes):
    """Whole numbers, the same on every rank, so that their mean is exact."""
    return {key: mx.round(g) * 3 for key, g in gradients(step, shapes, 1, 0).items()}


def scenarios(wrap, ranks, rank, folder):
    def run(optimizer, model, steps, shapes=SMALL, compile_it=False):
        step = stepper(optimizer, model, compile_it)
        for index in steps:
            step(gradients(index, shapes, ranks, rank))
        return model

    results = {}
    for name in RULES:
        optimizer = wrap(build(name, **CLIPPED))
        results[name] = [run(optimizer, tensors(0, SMALL), range(5)), optimizer.metrics]

    quantized = optim.training.Ema(wrap(build("Sgd", precision="int4")), 0.5, precision="int4")
    wide = {"a": (40, 32), "b": (33, 35)}
    model = tensors(0, wide, mx.bfloat16)
    for index in (0, 1, 3):
        quantized.update(model, exact_gradients(index, wide))
    results["quantized"] = [model, quantized.averaged_parameters(model)]

    # The ranks run the rules that reduce in kernels, and the one process on the fallback.
    with patch.object(paths, "is_compiling_on", lambda: rank is not None):
        for name, options in REDUCING.items():
            optimizer = wrap(build(name, **options, **CLIPPED))
            results[f"{name} in passes"] = run(optimizer, tensors(0, wide), range(4), wide)
            plans = optimizer._walk()[-1]._store.plans.values()
            routes = {x.executor.route for plan in plans for x in plan.batches}
            assert rank is None or not HAS_KERNELS or routes <= {"generated CPU kernels"}

    recipe = {"batch_axes": 1, "scale_by": "adamw_rms", "ns_coefficients": "polar_express"}
    matrices = {"stack": (2, 8, 3), "wide": (3, 8), "twin": (3, 8)}
    for name, dtype in (("Muon", "float16"), ("NorMuon", "bfloat16")):
        muon = wrap(build(name, **recipe, ns_dtype=dtype, weight_decay=0.1, cautious_decay=True))
        results[f"{name} in {dtype}"] = model = tensors(0, matrices)
        for index in (0, 1, 3):
            muon.update(model, exact_gradients(index, matrices))

    parts = [build("Muon"), build("Prodigy")]
    multi = optim.MultiOptimizer(parts, [lambda path, p: p.ndim == 2], **CLIPPED)
    wrapped = optim.training.Lookahead(optim.training.Accumulate(wrap(multi), 2), 2)
    results["wrapped"] = run(wrapped, tensors(0, SMALL), range(8))

    vetoed, model = optim.training.Accumulate(wrap(build("AdamW")), 2), tensors(0, SMALL)
    for index in (0, 1, 3, 4, 5):  # only rank 0 objects to the first micro-batch
        when = mx.array(bool(index or rank))
        vetoed.update(model, gradients(index, SMALL, ranks, rank), when=when)
        mx.eval(model, vetoed.state)
    results["vetoed"] = [model, vetoed.step]

    mixed = tensors(0, SMALL) | tensors(0, {"a": (3, 3)}, mx.bfloat16)
    late = wrap(build("AdamW", **CLIPPED))
    run(late, mixed, range(2), {"a": (3, 3)})
    results["late and mixed"] = run(late, mixed, range(2, 5))

    # It continues one process's file, is saved and loaded on these ranks, and is saved again.
    model = tensors(0, SHAPES)
    for source, target, steps in (("start", "middle", range(3, 5)), ("middle", "end", range(5, 7))):
        optimizer = wrap(build("AdamW", **CLIPPED))
        optim.checkpoint.load(folder / source, model, optimizer)
        run(optimizer, model, steps, SHAPES)
        optim.checkpoint.save(folder / target, model, optimizer)
    results["resumed"] = model
    held = sum(array.nbytes for array in optimizer.updatable_states())

    mx.enable_compile()
    results["compiled"] = run(
        wrap(optim.Sgd(0.1, 0.5)), tensors(0, SMALL), (0, 1, 3), compile_it=True
    )
    mx.disable_compile()
    return {"results": as_numpy(results), "held": held, "planned": optimizer.memory(model)}


if __name__ == "__main__":
    mx.disable_compile()
    group, folder = mx.distributed.init(strict=True, backend="ring"), Path(sys.argv[1])
    if sys.argv[2:] == ["die"] and group.rank() == 1:
        os._exit(3)
    report = scenarios(lambda o: Sharded(o, group), group.size(), group.rank(), folder)
    (folder / f"rank{group.rank()}").write_bytes(pickle.dumps(report))
