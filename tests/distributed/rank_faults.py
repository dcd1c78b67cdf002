"""What each rank of `test_order.py` runs: ranks that differ in what they evaluate or ask."""

import os
import pickle
import random
import re
import sys
from contextlib import contextmanager
from pathlib import Path

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten

import mlx_optim as optim
from mlx_optim import checkpoint, schedules
from mlx_optim.distributed import Sharded, collectives, fetching
from mlx_optim.kernels import paths
from mlx_optim.training import Accumulate, Ema, Lookahead, LossScaler, compile_step
from support import as_numpy, assert_close, assert_identical, tensors

SHAPES = {"a": (3, 3), "b": (3, 3), "c": (3,), "d": ()}
INNER = [
    lambda **o: optim.AdamW(0.1, bias_correction=True, **o),
    lambda **o: optim.ScheduleFreeSgd(0.1, groups={"c": {"lr": 0.05}}, **o),
    lambda **o: optim.MultiOptimizer(
        [optim.Sgd(0.1, 0.5), optim.Adam(0.05, groups={"d": {"lr_scale": 0.5}})], ["a"], **o
    ),
]
SCREENS = [
    {},
    {"transforms": [optim.transforms.clip_by_global_norm(1.0)], "skip_nonfinite": True},
    {"transforms": [lambda g: {name: x - g["d"] for name, x in g.items()}]},
]
WRAPPERS = [lambda x: Accumulate(x, 3), lambda x: Ema(x, 0.5), lambda x: Lookahead(x, 2)]
OPERATIONS = ["update"] * 5 + ["epoch", "save and load", "average", "flush"]


@contextmanager
def compiling(is_on):
    """Only where it is the point, since each of MLX's kernels takes a while to build."""
    if is_on:
        mx.enable_compile()
    yield
    if is_on:
        mx.disable_compile()


class Run:
    """With `rank=None`, it is one plain process that gets the mean gradients, and never stops."""

    def __init__(self, draw, rank, ranks, file):
        inner, options = draw.choice(INNER), draw.choice(SCREENS)
        wrappers = draw.sample(WRAPPERS, draw.randrange(3))
        self.rank, self.ranks, self.file = rank, ranks, file
        self.is_compiled = draw.random() < 0.25 and rank is not None
        self.is_weighted = WRAPPERS[0] in wrappers and draw.random() < 0.5
        self.scheduler_name = draw.choice(["exponential", "plateau"])

        def make():
            optimizer = inner(**options) if rank is None else Sharded(inner(**options))
            for wrap in wrappers:
                optimizer = wrap(optimizer)
            return optimizer

        self.make = make
        names = random.Random(rank or 0).sample(list(SHAPES), len(SHAPES))
        self.model = {name: tensors(0, SHAPES)[name] for name in names}
        self.start()

    def start(self):
        optimizer = self.optimizer = self.make()
        config = {"gamma": 0.5, "patience": 0, "min_lr": 0.02}
        self.scheduler = schedules.get_scheduler(self.scheduler_name, optimizer, config)

        def step(gradients, weight):
            optimizer.update(
                self.model, gradients, **{"weight": weight} if self.is_weighted else {}
            )

        state = [self.model, optimizer.state]
        self.step = mx.compile(step, inputs=state, outputs=state) if self.is_compiled else step

    def do(self, operation, seed):
        if operation == "update":
            ranks = range(self.ranks) if self.rank is None else [self.rank]
            weights = [1.0 + (seed + rank) % 3 * self.is_weighted for rank in ranks]
            every = [tensors(10 * seed + rank, SHAPES) for rank in ranks]
            mean = {
                n: sum(w * g[n] for w, g in zip(weights, every)) / sum(weights) for n in self.model
            }
            with compiling(self.is_compiled):
                self.step(mean, mx.array(sum(weights)))
        elif operation == "epoch":
            self.scheduler.step(1.0)
        elif operation == "save and load" and self.rank is not None:
            helpers = {"scheduler": self.scheduler}
            checkpoint.save(
                self.file, self.model, self.optimizer, helpers=helpers, background=seed % 2
            )
            self.start()
            checkpoint.load(
                self.file, self.model, self.optimizer, helpers={"scheduler": self.scheduler}
            )
        elif operation == "average" and hasattr(self.optimizer, "averaged_parameters"):
            self.average = self.optimizer.averaged_parameters(self.model)
        elif operation == "flush" and hasattr(self.optimizer, "flush"):
            self.optimizer.flush(self.model)

    def evaluate_something(self, draw):
        arrays = [array for _, array in tree_flatten([self.model, self.optimizer.state])]
        for array in draw.sample(arrays, draw.choice([0, 0, 1, 3])):
            mx.eval(array)

    def result(self):
        averaged = getattr(self.optimizer, "averaged_parameters", dict)(self.model)
        return {"model": self.model, "averaged": averaged, "step": self.optimizer.step}


def sequences(seeds, rank, ranks, folder):
    """Two runs at once, whose operations are drawn alike on all ranks, and evaluated unalike."""
    results = {}
    for seed in seeds:
        draw, own = random.Random(seed), random.Random(f"{seed} {rank}")
        runs = [Run(draw, rank, ranks, folder / f"run{n}") for n in range(2)]
        for number in range(16):
            draw.choice(runs).do(draw.choice(OPERATIONS), number)
            own.choice(runs).evaluate_something(own)
        results[f"seed{seed}"] = as_numpy([run.result() for run in runs])
    return as_numpy(results)


def experts():
    return {"x": mx.full(2, 100.0), "y": mx.zeros(2), "z": mx.zeros(3)}


def disagreements(rank, folder):
    for other in "yz":  # of the same shape, and of another
        optimizer, model = Sharded(optim.Sgd(1.0)), experts()
        with pytest.raises(optim.GradientError, match=r"only ranks \[0\] have 'x'"):
            optimizer.update(model, {(name := other if rank else "x"): mx.ones_like(model[name])})
        assert_identical(model, experts())
    with pytest.raises(optim.GradientError, match="same calls"):
        optimizer.save(folder / "odd") if rank else optimizer.update(model, experts())

    optimizer, model = Sharded(optim.Adam(0.1, betas=(0.5 if rank else 0.9, 0.99))), experts()
    with pytest.raises(optim.GradientError, match=r"same options.* betas=\[0\.5"):
        optimizer.update(model, experts())
    assert_identical(model, experts())

    optimizer, model = Sharded(optim.Sgd(1.0)), {"x": mx.ones(2)}
    (step := compile_step(model, optimizer, lambda m: m["x"].sum()))()
    optimizer.learning_rate = rank + 1
    with pytest.raises(optim.GradientError, match=r"only ranks \[0\] have lr=1"):
        step()
    assert model["x"].tolist() == [0, 0]

    model = {"z" if rank else "x": mx.ones(2 + rank)}
    with pytest.raises(optim.GradientError, match="same call"):
        compile_step(model, Sharded(optim.Sgd(1.0)), lambda m: sum(m.values()).sum())()
    assert sum(model.values()).tolist() == [1] * (2 + rank)

    optimizer, model = Sharded(optim.Sgd(1.0)), experts()
    optimizer.init({"x": model["x"]}), optimizer.init({"y": model["y"]})
    if optimizer.group.size() == 2:  # each sends its tensor, or the padding, in the same bytes
        state = [model, optimizer.state]
        mx.compile(lambda g: optimizer.update(model, g), state, state)(
            {"y" if rank else "x": mx.ones(2)}
        )
        with pytest.raises(optim.GradientError, match="left its update out"):
            optimizer.save(folder / "odd")


def only_the_loss(rank, ranks, folder):
    """Two compiled steps, with the program's own collective and a save between their exchanges."""
    models = [{"w": mx.zeros(2), "b": mx.zeros(())} for _ in range(2)]
    optimizers = [Sharded(optim.Sgd(lr, 0.5)) for lr in (1.0, 2.0)]
    steps = [
        compile_step(model, optimizer, lambda m, slope: slope * (m["w"].sum() + m["b"]))
        for model, optimizer in zip(models, optimizers)
    ]
    for _ in range(2):
        losses = [step(mx.array(2.0 * rank)) for step in steps]
        mx.eval(losses[rank % 2], models[rank % 2]["b"] if rank else [])
        assert mx.distributed.all_sum(mx.ones(2)).tolist() == [ranks] * 2
        optimizers[1].save(folder / "between")
    assert [m["w"][0].item() for m in models] == pytest.approx(
        [-2.5 * (ranks - 1), -5 * (ranks - 1)]
    )


def uneven(rank, ranks):
    """At the end of an epoch rank 0 has three micro-batches, and the others one or none."""
    for others in (0, 1):
        optimizer, model = Accumulate(Sharded(optim.Sgd(1.0)), 4), {"w": mx.zeros(())}
        optimizer.init(model)
        for _ in range(others if rank else 3):
            optimizer.update(model, {"w": mx.array(4.0 * bool(rank) + 1)})
        optimizer.flush(model)
        theirs = others * (ranks - 1)
        assert model["w"].item() == pytest.approx(-(3 + 5 * theirs) / (3 + theirs))

    (idle := Sharded(optim.AdamW(1.0))).update(model := {"w": mx.ones(())}, dict(model), weight=0)
    assert model["w"].item() == 1 and idle.step.item() == 0

    scaler = LossScaler(8.0)
    assert not scaler.step(Sharded(optim.Sgd(1.0)), model, {"w": mx.array(1.0 if rank else mx.inf)})
    assert scaler.get_scale() == 4

    first, second = (Sharded(optim.Sgd(1.0, 0.5)) for _ in range(2))
    first.update(model := experts(), {"x": mx.ones(2)})
    first.update(model, experts())
    second.state = first.state
    with pytest.raises(optim.CheckpointError, match="use a file"):
        second.update(model, experts())


def saves(rank, folder):
    """In pieces, of which rank 0 holds one at a time; and a failure to write reaches every rank."""
    shapes = {f"w{i}": (64, 256) for i in range(6)}
    plain, optimizer = optim.Adam(0.1), Sharded(optim.Adam(0.1))
    for each in (plain, optimizer):
        each.update(model := tensors(0, shapes), tensors(1, shapes))
        mx.eval(model, each.state)
    fetching.BUCKET = 6000
    mx.synchronize()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    optimizer.save(folder / "pieces")
    assert (
        mx.get_peak_memory() - before < 2 * 64 * 256 * 4
    )  # the other ranks hold six such arrays or more
    (loaded := optim.Adam(0.1)).load(folder / "pieces")
    assert_close(loaded.state, plain.state)
    optimizer.save(folder / "foreign", "mlx")
    loaded.load(folder / "foreign")
    assert_close(loaded.state, plain.state)
    with pytest.raises(
        optim.CheckpointError if rank else FileNotFoundError, match="No such folder"
    ):
        optimizer.save(folder / "missing" / "file")


def bytes_sent(dtype):
    """By each rank of a ring in one update, over what an `all_sum` of the gradients sends."""
    ranks, sent, run = mx.distributed.init().size(), [], collectives.Collectives._run

    def counted(self, collective, array):
        sent.append(
            array.nbytes * (ranks - 1) * (2 / ranks if collective is mx.distributed.all_sum else 1)
        )
        return run(self, collective, array)

    model = tensors(0, {f"w{i}": (100, 100) for i in range(6)}, dtype)
    optimizer = Sharded(optim.Sgd(0.1, **SCREENS[1]))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(collectives.Collectives, "_run", counted)
        optimizer.update(model, dict(model))
    return sum(sent) / (sum(x.nbytes for x in model.values()) * 2 * (ranks - 1) / ranks)


def manual(folder):
    page = (Path(__file__).parents[2] / "docs/distributed.md").read_text()
    os.chdir(folder)
    exec("\n".join(re.findall(r"^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE)), {})


if __name__ == "__main__":
    group, folder = mx.distributed.init(strict=True, backend="ring"), Path(sys.argv[1])
    os.environ[paths.SWITCH], seeds = sys.argv[2], range(int(sys.argv[3]), int(sys.argv[4]))
    rank = group.rank()
    mx.disable_compile()
    paths.is_compiling_on = lambda: True
    manual(folder)
    with compiling(True):
        disagreements(rank, folder)
        only_the_loss(rank, group.size(), folder)
    uneven(rank, group.size())
    saves(rank, folder)
    report = {"sent": [bytes_sent(dtype) for dtype in (mx.float32, mx.bfloat16)]}
    report["results"] = sequences(seeds, rank, group.size(), folder)
    (folder / f"rank{rank}").write_bytes(pickle.dumps(report))

    # Only rank 0 evaluates this last step, so the others must take their part as they exit.
    mx.enable_compile()
    optimizer, model = Sharded(optim.Sgd(1.0)), experts()
    state = [model, optimizer.state]
    mx.compile(lambda g: optimizer.update(model, g), state, state)(experts())
    assert rank or model["x"].tolist() == pytest.approx([0, 0], abs=1e-4)
