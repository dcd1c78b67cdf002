"""What each rank of `test_split_models.py` runs. A whole model is the reference."""

import gc
import sys
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.nn.layers.distributed import fully_shard, shard_inplace, shard_linear
from mlx.utils import tree_flatten, tree_map

import mlx_optim as optim
from mlx_optim import checkpoint, distributed, parameters, transforms
from mlx_optim.distributed import Sharded, mark_sharded, shard_weights
from mlx_optim.kernels import paths
from mlx_optim.training import Accumulate, Ema, LossScaler, chunked_cross_entropy, compile_step
from support import RULES, assert_close, assert_identical, build

WAYS = ("fully_shard", "tensor parallel", "shard_weights")
WIDTH, WIDE, VOCABULARY, ROWS = 32, 128, 36, 12
CLIPPED = {"transforms": [transforms.clip_by_global_norm(0.1)], "skip_nonfinite": True}
RECIPES = {
    "clipped": lambda model: build("AdamW", eps=1e-3, **CLIPPED),
    "per tensor": lambda model: build(
        "Sgd", transforms=[transforms.clip_by_norm(0.01)], skip_nonfinite="per_tensor"
    ),
    "transforms": lambda model: build(
        "Sgd",
        transforms=[transforms.centralize(), transforms.adaptive_clip(0.01)],
        groups={"layers.0.up.weight": {"lr_scale": 3.0}},
    ),
    "muon_with_adamw": lambda model: optim.muon_with_adamw(model, 0.01, 0.01, eps=1e-3, **CLIPPED),
    "selected by size": lambda model: optim.MultiOptimizer(
        [build("Sgd", groups={is_up: {"lr_scale": 3.0}}), build("Sgd", lr=0.001)], [is_up]
    ),
    "wrapped": lambda model: Accumulate(Ema(build("LAMB", eps=1e-3), 0.5), 2),
}


def is_up(_, array):
    return array.shape == (2 * WIDE, WIDTH)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.RMSNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDE), nn.Linear(WIDE, WIDTH)

    def __call__(self, x):
        gate, value = mx.split(self.up(self.norm(x)), 2, axis=-1)
        return x + self.down(mx.tanh(gate) * value)


class Net(nn.Module):
    def __init__(self, layers=2):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = [Block() for _ in range(layers)]

    def hidden(self, tokens):
        x = self.embedding(tokens)
        for layer in self.layers:
            x = layer(x)
        return x

    def __call__(self, tokens):
        return self.embedding.as_linear(self.hidden(tokens))


def new_model(way=None, seed=0, layers=2):
    mx.random.seed(seed)
    model = Net(layers)
    if way == "fully_shard":
        model.embedding = fully_shard(model.embedding)
        model.layers = list(map(fully_shard, model.layers))
    for layer in model.layers if way == "tensor parallel" else ():
        layer.up = shard_linear(layer.up, "all-to-sharded", segments=2)
        layer.down = shard_linear(layer.down, "sharded-to-all")
        mark_sharded(layer.up, "all-to-sharded", segments=2)
    return shard_weights(model) if way == "shard_weights" else model


def tokens_of(step, way=None):
    """Under tensor parallelism every rank has the whole batch."""
    tokens, group = mx.random.randint(0, VOCABULARY, (ROWS, 5), key=mx.random.key(step)), GROUP
    return tokens if way in (None, "tensor parallel") else tokens[group.rank() :: group.size()]


def loss_fn(model, tokens):
    return nn.losses.cross_entropy(model(tokens[:, :-1]), tokens[:, 1:], reduction="mean")


def train(model, optimizer, way, steps, spoilt=None):
    """At the step `spoilt`, one gradient has a NaN on the last rank alone."""
    for step in steps:
        _, gradients = nn.value_and_grad(model, loss_fn)(model, tokens_of(step, way))
        if step == spoilt:
            layer = gradients["layers"][0]
            is_last = way is None or GROUP.rank() == GROUP.size() - 1
            layer.get("module", layer)["up"]["weight"] *= mx.nan if is_last else 1.0
        optimizer.update(model, gradients)
        mx.eval(model.state, optimizer.state)


def as_whole(model, optimizer, make):
    """What one process loads from the ranks' file."""
    checkpoint.save(FOLDER / "whole", model, optimizer)
    whole = new_model(seed=1, layers=len(model.layers))
    checkpoint.load(FOLDER / "whole", whole, twin := make(whole))
    return [whole.parameters(), twin.state]


def matches_one_process(way, make, layers=2, spoilt=None):
    split, whole = new_model(way, layers=layers), new_model(layers=layers)
    ours, theirs = make(split), make(whole)
    for model, optimizer, own_way in ((split, ours, way), (whole, theirs, None)):
        mx.random.seed(3)
        train(model, optimizer, own_way, range(3), spoilt)
    assert_close(as_whole(split, ours, make), [whole.parameters(), theirs.state], 2e-3, 2e-5)
    return ours


def recipes():
    for way in WAYS:
        for name, make in RECIPES.items():
            is_guarded = name in ("clipped", "per tensor", "muon_with_adamw")
            metrics = matches_one_process(way, make, spoilt=1 if is_guarded else None).metrics
            counted = "skipped_tensors" if name == "per tensor" else "skipped_steps"
            assert not is_guarded or metrics[counted].item() == 1


def rules():
    for name in RULES:

        def make(_, name=name):
            mx.random.seed(2)
            has_eps = isinstance(getattr(build(name), "eps", None), float)
            options = {"eps": 1e-3} if has_eps else {}
            return build(name, **options | ({"lr": 1e-6} if name.endswith("SGLD") else {}))

        if name == "SOAP":
            with pytest.raises(optim.BuildError, match="SOAP cannot train"):
                train(new_model(WAYS[1]), make(None), WAYS[1], [0])
        elif name not in ("Lion", "Rprop"):  # a sign makes a whole step of a rounding
            matches_one_process(WAYS[1], make, layers=1)


def compiled():
    mx.enable_compile()
    for way in WAYS:
        split, whole = new_model(way, layers=1), new_model(layers=1)
        ours, theirs = (optim.Sgd(0.5, 0.5, **CLIPPED) for _ in range(2))
        step = compile_step(split, ours, loss_fn)
        for index in range(2):
            mx.eval(step(tokens_of(index, way)), split.state, ours.state)
        mx.disable_compile()
        train(whole, theirs, None, range(2))
        actual = as_whole(split, ours, lambda _: optim.Sgd(0.5, 0.5, **CLIPPED))
        assert_close(actual, [whole.parameters(), theirs.state], 2e-3, 2e-5)
        mx.enable_compile()
    mx.disable_compile()


def files():
    """A run resumes bit for bit, whichever way loads it in between, and whatever its precision."""
    for precision, name in (("int8", "AdamW"), ("int4", "AdamW"), ("float32", "Adafactor")):

        def make(_=None, precision=precision, name=name):
            return build(name, precision=precision)

        for way, other in zip(WAYS, (*WAYS[1:], None)):
            model, optimizer = new_model(way), make()
            optimizer.init(model.trainable_parameters())
            train(model, optimizer, way, range(2))
            checkpoint.save(FOLDER / "first", model, optimizer)
            train(model, optimizer, way, [2])

            checkpoint.load(FOLDER / "first", between := new_model(other, 1), carrier := make())
            checkpoint.save(file := FOLDER / f"second{GROUP.rank()}", between, carrier)
            checkpoint.load(file, resumed := new_model(way, 1))
            (twin := make()).load(file)  # with no model, so it is cut at the first update
            train(resumed, twin, way, [2])
            assert_identical(
                [resumed.parameters(), twin.state], [model.parameters(), optimizer.state]
            )


def quantized_state_is_the_whole_tensors():
    """A step with no gradient applies the momentum that one process saved."""
    for precision in ("int8", "int4"):
        whole, split = new_model(), new_model(WAYS[1])
        theirs, ours = (optim.Sgd(0.1, 0.9, precision=precision) for _ in range(2))
        train(whole, theirs, None, [0])
        checkpoint.save(file := FOLDER / f"one{GROUP.rank()}", whole, theirs)
        checkpoint.load(file, split, ours)
        assert "v_scale" in ours.state["layers"][0]["down"]["weight"]
        for model, each in ((whole, theirs), (split, ours)):
            each.update(model, tree_map(mx.zeros_like, model.parameters()))
        assert_identical(as_whole(split, ours, lambda _: optim.Sgd(0.1))[0], whole.parameters())


def no_rank_holds_the_whole():
    def added(action):
        gc.collect()
        mx.synchronize()
        mx.reset_peak_memory()
        before = mx.get_active_memory()
        action()
        return mx.get_peak_memory() - before

    whole = new_model(layers=16)
    size = sum(x.nbytes for _, x in tree_flatten(whole.parameters()))
    whole.save_weights(weights := str(FOLDER / f"weights{GROUP.rank()}.safetensors"))
    model, optimizer = new_model(layers=16).load_weights(weights), optim.Sgd(0.1, 0.9)
    share = 1 / GROUP.size() + 0.25
    assert added(lambda: shard_weights(model)) < share * size
    optimizer.init(model)
    assert added(lambda: checkpoint.save(FOLDER / "big", model, optimizer)) < 0.25 * size
    assert added(lambda: checkpoint.load(FOLDER / "big", model, optimizer)) < share * 2 * size


def marks_and_masks():
    split, whole = new_model(), new_model()
    for model in (split, whole):
        mask = mx.arange(2 * WIDE * WIDTH) % 3 == 0
        parameters.freeze_weights(model.layers[0].up, "weight", {"weight": mask})
        model.layers[1].down.freeze()
    shard_weights(split)
    train(split, ours := optim.Sgd(0.5), "shard_weights", [0])
    train(whole, optim.Sgd(0.5), None, [0])
    checkpoint.save(FOLDER / "marks", split, ours)
    checkpoint.load(FOLDER / "marks", other := new_model("fully_shard", 1))
    checkpoint.save(FOLDER / "marks again", other)
    checkpoint.load(FOLDER / "marks again", loaded := new_model(seed=1))
    assert_close(dict(loaded), dict(whole), 1e-4, 1e-6)
    assert loaded.trainable_parameters()["layers"][1]["down"] == {}


def chunked_loss_and_diagnosis():
    def chunked(model, tokens):
        return chunked_cross_entropy(model.hidden(tokens[:, :-1]), model.embedding, tokens[:, 1:])

    split, whole = new_model("shard_weights"), new_model()
    ours = nn.value_and_grad(split, chunked)(split, tokens_of(0, "shard_weights"))[1]
    theirs = nn.value_and_grad(whole, loss_fn)(whole, tokens_of(0))[1]
    actual, expected = (optim.Sgd(0.1).diagnose(*x) for x in ((split, ours), (whole, theirs)))
    mx.eval(actual)
    assert_close(
        *({n: list(x) for n, x in each.items()} for each in (actual, expected)), 1e-3, 1e-7
    )


def weights_read_outside_their_modules_call():
    class Positions(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale, self.positions = mx.ones(WIDTH), nn.Embedding(8, WIDTH)
            self.layers, self.gains = [nn.Linear(WIDTH, WIDTH)], [mx.ones(WIDTH)]

        def encode(self, tokens):
            x = tokens[..., None] / VOCABULARY + self.positions.weight[: tokens.shape[1]]
            return self.layers[0](x * self.scale * (self.gains + self.gains)[1]).square().mean()

        __call__ = encode

    def trained(way):
        mx.random.seed(0)
        model = shard_weights(Positions()) if way else Positions()
        optim.Sgd(0.5).update(model, nn.value_and_grad(model, model.encode)(tokens_of(0, way))[1])
        return [model.scale, model.gains[0], model.positions.weight, model.layers[0].weight]

    assert_close(trained("shard_weights"), trained(None), 1e-4, 1e-6)


def refusals():
    model = new_model(WAYS[1])
    gradients = tree_map(mx.ones_like, model.parameters())
    with pytest.raises(optim.GradientError, match="without Sharded"):
        Sharded(optim.Sgd(0.1)).update(model, gradients)
    with pytest.raises(optim.GradientError, match="LBFGS cannot"):
        optim.LBFGS().minimize(model, lambda: (mx.array(1.0), gradients))
    with pytest.raises(optim.BuildError, match="sharded already"):
        shard_weights(model)

    scaler, optimizer = LossScaler(8.0), optim.Sgd(0.1)
    gradients["layers"][0]["up"]["weight"] *= mx.inf if GROUP.rank() else 1.0
    assert not scaler.step(optimizer, model, gradients) and scaler.get_scale() == 4
    assert optimizer.step.item() == 0

    with pytest.raises(optim.CheckpointError if GROUP.rank() else FileNotFoundError):
        checkpoint.save(FOLDER / "missing" / "file", model, optimizer)
    shard_inplace(model.embedding, "all-to-sharded")
    with pytest.raises(optim.CheckpointError, match=r"embedding\.weight.*mark_sharded"):
        checkpoint.save(FOLDER / "lossy", model)
    mark_sharded(model.embedding, "all-to-sharded")
    checkpoint.save(FOLDER / "marked", model)
    checkpoint.load(FOLDER / "marked", whole := new_model(seed=1))
    assert_identical(whole.parameters(), new_model().parameters())

    with pytest.raises(optim.GradientError, match="nothing to train"):
        optim.Sgd(0.1).update(model.freeze(), {})
    late = new_model("shard_weights")
    late.layers[0].up.lora_a = mx.zeros((WIDTH, 2))
    with pytest.raises(optim.GradientError, match="Add adapters"):
        late(tokens_of(0))


def each_rank_resumes_its_own_random_state():
    for is_split in (False, True):
        mx.random.seed(0)
        model, optimizer = nn.Sequential(nn.Linear(12, 12)), optim.Sgd(0.1)
        if is_split:
            distributed.shard_weights(model)
        run = FOLDER / f"seeds{is_split}", model, optimizer if is_split else Sharded(optimizer)
        mx.random.seed(GROUP.rank())
        checkpoint.save(*run)
        expected = mx.random.uniform().item()
        checkpoint.load(*run)
        assert mx.random.uniform().item() == expected


def with_sum_scatter():
    """As on JACCL, where our own exchanges use it too."""
    calls = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            mx.distributed, "sum_scatter", lambda *a, **k: calls.append(1) or scatter(*a, **k)
        )
        matches_one_process("shard_weights", RECIPES["clipped"], layers=1)
        split, whole, before = new_model(), new_model(), len(calls)
        train(split, Sharded(RECIPES["per tensor"](split)), "data", range(2), spoilt=1)
        train(whole, RECIPES["per tensor"](whole), None, range(2), spoilt=1)
    assert_close(split.parameters(), whole.parameters(), 2e-3, 2e-5)
    assert GROUP.size() == 2 or 1 < before < len(calls) - 1


def scatter(array, *, group=None, stream=None):
    """The ring lacks `sum_scatter`, without which MLX's `fully_shard` has no gradient."""
    return mx.split(mx.distributed.all_sum(array, group=group), GROUP.size())[GROUP.rank()]


def fully_sharded(case):
    """Only MLX's wrapper gets the stand-in. Our own code must find that the ring lacks it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mx.distributed, "sum_scatter", scatter)
        patch.setattr(distributed.weights, "has_sum_scatter", lambda _: False)
        case()


if __name__ == "__main__":
    GROUP, FOLDER = mx.distributed.init(strict=True, backend="ring"), Path(sys.argv[1])
    mx.disable_compile()
    assert not distributed.collectives.has_sum_scatter(GROUP)
    if "kernels" in sys.argv:
        paths.is_compiling_on = lambda: True
    for name in sys.argv[2:]:
        if name == "with_sum_scatter":
            with_sum_scatter()
        elif name != "kernels":
            fully_sharded(globals()[name])
