"""Checkpointed layers, whose MLPs run in chunks, give the plain layers' numbers in less memory."""

import copy
from importlib import import_module

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_flatten
from mlx_lm.models import llama
from mlx_lm.tuner.trainer import default_loss

from mlx_optim.cli.lora.layers import verify_mlps
from mlx_optim.cli.lora.model import adapt
from mlx_optim.cli.lora.rules import complete
from mlx_optim.memory import predict_peak
from mlx_optim.optimizers import Sgd
from mlx_optim.quirks.random import current_key
from mlx_optim.training import recompute
from support import assert_close
from tiny_lm import CONFIG

HEADS = {"num_key_value_heads": 1, "head_dim": 16, "rope_theta": 1e4}
KINDS = {
    "llama": {},
    "qwen3": HEADS | {"max_position_embeddings": 64, "tie_word_embeddings": True},
    "gemma2": HEADS | {"query_pre_attn_scalar": 16},
    "mixtral": HEADS | {"num_local_experts": 4, "num_experts_per_tok": 2},
}
BATCH = mx.arange(2 * 34).reshape(2, 34) * 7 % 100, mx.array([[0, 34], [5, 20]])


def new_model(kind="llama", **sizes):
    module = import_module(f"mlx_lm.models.{kind}")
    config = CONFIG | {"model_type": kind} | KINDS[kind] | sizes
    return module.Model(module.ModelArgs.from_dict(config))


def adapted(base, grad_checkpoint, kind="lora", dropout=0.0, layers=1):
    adapters = {"rank": 2, "scale": 2.0, "dropout": dropout}
    if kind == "dora":  # mlx-lm has no DoRA for experts
        modules = base.layers[0].named_modules()
        adapters["keys"] = [x for x, y in modules if isinstance(y, nn.Linear | nn.QuantizedLinear)]
    given = {"grad_checkpoint": grad_checkpoint, "fine_tune_type": kind, "num_layers": layers}
    if kind != "full":
        given["lora_parameters"] = adapters
    settings = complete({"train": True} | given)
    adapt(model := copy.deepcopy(base), settings)
    model.apply(lambda x: 0.1 * mx.random.normal(x.shape), lambda _, name, __: name == "lora_b")
    return model.train()


def step_of(model):
    """The loss, the gradients, and the random state that the next step would start from."""
    state = [model.state, mx.random.state]
    mx.random.seed(1)
    step = nn.value_and_grad(model, lambda: default_loss(model, *BATCH)[0])
    return *mx.compile(step, state, state)(), current_key()


@pytest.fixture
def chunk_counts(monkeypatch):
    """The number of chunks in each backward pass through an MLP."""
    counts, original = [], recompute.vjp_in_chunks

    def counted(function, chunks, *arguments, **options):
        counts.append(len(chunks))
        return original(function, chunks, *arguments, **options)

    monkeypatch.setattr(recompute, "vjp_in_chunks", counted)
    return counts


@pytest.mark.parametrize("method", ["lora", "dora", "qlora", "dropout", "full"])
@pytest.mark.parametrize("kind", KINDS)
def test_the_loss_and_gradients_are_the_plain_layers(kind, method, chunk_counts):
    base = new_model(kind)
    if method == "qlora":
        nn.quantize(base, 32)
    options = {"qlora": {}, "dropout": {"dropout": 0.3}}.get(method, {"kind": method})
    expected = step_of(adapted(base, False, **options))
    model = adapted(base, True, **options)
    assert verify_mlps(model) is None
    assert_close(step_of(model), expected, atol=1e-6)
    is_whole = (kind, method) == ("mixtral", "dropout")  # its masks are for sorted tokens
    assert not chunk_counts if is_whole else chunk_counts[0] > 1


@pytest.mark.slow
def test_a_compiled_step_has_the_plain_layers_masks(compiled):
    base = new_model(num_hidden_layers=1)
    actual, expected = (step_of(adapted(base, x, dropout=0.3)) for x in (True, False))
    assert_close(actual, expected, atol=1e-6)


@pytest.mark.once
def test_bfloat16_is_as_near_to_float32_as_in_the_plain_layer():
    (base := new_model()).set_dtype(mx.bfloat16)
    chunked, plain = (step_of(adapted(base, x, "full"))[1] for x in (True, False))
    base.set_dtype(mx.float32)
    exact = step_of(adapted(base, False, "full"))[1]
    for (_, x), (_, y), (_, z) in zip(*map(tree_flatten, (chunked, plain, exact))):
        assert x.dtype == mx.bfloat16
        assert mx.linalg.norm(x - z) < 1.5 * mx.linalg.norm(y - z)


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_chunks_halve_the_activations_of_a_wide_mlp(dropout):
    base, batch = new_model(intermediate_size=1024), (mx.zeros((8, 33), mx.int32), BATCH[1][:1])
    chunked, whole = (adapted(base, True, dropout=dropout) for _ in range(2))
    for layer in whole.layers:
        object.__setattr__(layer.mlp, "__class__", llama.MLP)
    with mx.stream(mx.cpu):
        plans = [predict_peak(x, Sgd(0.1), default_loss, *batch) for x in (chunked, whole)]
    assert plans[0].sizes["Activations"] < 0.5 * plans[1].sizes["Activations"]


@pytest.mark.parametrize(("options", "tokens"), [({"kind": "dora"}, 2), ({"dropout": 0.1}, 256)])
def test_dequantized_weights_and_masks_are_not_kept_between_the_passes(options, tokens, compiled):
    def activations(layers):
        nn.quantize(base := new_model(intermediate_size=1024, num_hidden_layers=layers), 32)
        batch = mx.zeros((1, tokens + 1), mx.int32), BATCH[1][:1]
        model = adapted(base, True, layers=-1, **options)
        return predict_peak(model, Sgd(0.1), default_loss, *batch).sizes["Activations"]

    with mx.stream(mx.cpu):
        assert activations(4) < 1.2 * activations(2)


ODD_MLPS = {
    "mixes tokens": lambda y: y.cumsum(axis=1),
    "mixes rows": lambda y: y - y.mean(axis=0),
    "reads positions": lambda y: y * mx.arange(y.shape[1])[:, None],
    "needs two rows": lambda y: y * mx.ones((2, 1, 1)),
    "adds noise": lambda y: y + mx.random.normal(y.shape),
}


@pytest.mark.parametrize("name", ODD_MLPS)
def test_an_mlp_that_does_not_agree_is_left_whole(name, chunk_counts):
    class Odd(llama.MLP):
        def __call__(self, x):
            return ODD_MLPS[name](super().__call__(x))

    base = new_model()
    base.layers[1].mlp = Odd(base.args)
    model = adapted(base, True)
    assert "1 of 2 MLPs cannot run in chunks" in verify_mlps(model)
    assert_close(step_of(model), step_of(adapted(base, False)), atol=1e-6)
    assert not chunk_counts


def test_the_check_leaves_the_weights_their_names_and_the_random_state():
    base = new_model()
    model = adapted(base, True, dropout=0.5)
    key, before = current_key(), dict(tree_flatten(model.parameters()))
    verify_mlps(model)
    assert mx.array_equal(current_key(), key)
    assert all(x is before[name] for name, x in tree_flatten(model.parameters()))
    assert before.keys() == dict(tree_flatten(adapted(base, False).parameters())).keys()


def test_the_command_says_that_it_leaves_an_mlp_whole(train, monkeypatch, capsys):
    call = llama.MLP.__call__
    monkeypatch.setattr(llama.MLP, "__call__", lambda self, x: call(self, x).cumsum(axis=1))
    train("run", "--iters", 1, "--grad-checkpoint")
    assert capsys.readouterr().out.count("2 of 2 MLPs cannot run in chunks") == 1
