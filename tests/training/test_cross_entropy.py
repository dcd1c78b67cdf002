"""`chunked_cross_entropy` against the loss of all the logits at once, in MLX's own operations."""

import gc
import io
import math

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.utils import tree_flatten
from mlx_lm.tuner.dora import DoRALinear
from mlx_lm.tuner.lora import LoRAEmbedding, LoRALinear

from mlx_optim.errors import GradientError
from mlx_optim.training import chunked_cross_entropy
from support import assert_close

WIDTH, VOCABULARY = 32, 50
PYTORCH = [("none", [0.669846, 0.0, 2.069846]), ("sum", 2.739692), ("mean", 1.369846)]
"""What `torch.nn.functional.cross_entropy` gives for the three tokens of the test below."""


def linear(bias=False):
    return nn.Linear(WIDTH, VOCABULARY, bias)


def adapted(kind, base, **options):
    head = kind.from_base(base.freeze(), r=2, scale=2.0, **options)
    head.lora_b = 0.1 * mx.random.normal(head.lora_b.shape)
    return head


HEADS = {
    "frozen": lambda: linear().freeze(),
    "trained": linear,
    "biased": lambda: linear(bias=True),
    "bias alone": lambda: linear(bias=True).freeze(keys="weight"),
    "tied": lambda: nn.Embedding(VOCABULARY, WIDTH),
    "quantized": lambda: linear().to_quantized(32),
    "quantized and tied": lambda: nn.Embedding(VOCABULARY, WIDTH).to_quantized(32),
    "lora": lambda: adapted(LoRALinear, linear().to_quantized(32)),
    "dora": lambda: adapted(DoRALinear, linear()),
    "lora and tied": lambda: adapted(LoRAEmbedding, nn.Embedding(VOCABULARY, WIDTH)),
}


class Model(nn.Module):
    def __init__(self, head):
        super().__init__()
        self.head, self.body = head, nn.Linear(WIDTH, WIDTH)
        if not hasattr(head, "as_linear"):
            self.embedding = nn.Embedding(VOCABULARY, WIDTH)

    def __call__(self, tokens):
        return 3 * self.body(self.get("embedding", self.head)(tokens))


def whole(hidden, head, targets, weights=None, *, transform=lambda x: x, reduction="mean", **rest):
    logits = transform(getattr(head, "as_linear", head)(hidden)).astype(mx.float32)
    weights = mx.ones(targets.shape) if weights is None else weights
    losses = nn.losses.cross_entropy(logits, targets, **rest) * weights
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / weights.sum()}[reduction]


def batch(shape=(3, 13)):
    tokens, targets = mx.random.randint(0, VOCABULARY, (2, *shape))
    return tokens, targets, mx.random.uniform(shape=shape) * (tokens % 4 > 0)


def differentiated(loss, model, tokens, *arguments, scale=1.0, **options):
    def scaled():
        return scale * loss(model(tokens), model.head, *arguments, **options)

    value, gradients = nn.value_and_grad(model, scaled)()
    return {"loss": value, **dict(tree_flatten(gradients))}


def assert_like_whole(*arguments, **options):
    expected = differentiated(whole, *arguments, **options)
    assert_close(differentiated(chunked_cross_entropy, *arguments, **options), expected, atol=1e-6)


@pytest.mark.parametrize("is_training", [True, False])
@pytest.mark.parametrize("head", HEADS)
def test_the_loss_and_gradients_are_those_of_all_the_logits(head, is_training):
    assert_like_whole(Model(HEADS[head]()).train(is_training), *batch())


@pytest.mark.parametrize("shape", [(), (1,), (7,), (2, 3, 23)])
def test_any_number_of_tokens_works_without_weights(shape):
    assert_like_whole(Model(linear()), *batch(shape)[:2])


def test_a_capped_sum_over_a_mask_can_be_scaled():
    tokens, targets, weights = batch()
    options = {"transform": lambda x: 0.5 * mx.tanh(x / 0.5), "reduction": "sum", "scale": -0.1}
    assert_like_whole(Model(HEADS["tied"]()), tokens, targets, weights > 0, **options)


@pytest.mark.parametrize("label_smoothing", [0.0, 0.2])
@pytest.mark.parametrize("head", ["frozen", "tied", "lora"])
def test_each_tokens_loss_takes_its_own_cotangent(head, label_smoothing):
    def preference(loss):
        def of_rows(*arguments):
            rows = loss(*arguments, reduction="none", label_smoothing=label_smoothing).mean(axis=1)
            return nn.log_sigmoid(rows[0] - rows[1]) + 0 * rows[2]

        return of_rows

    arguments = Model(HEADS[head]()), *batch()
    actual, expected = (
        differentiated(preference(loss), *arguments) for loss in (chunked_cross_entropy, whole)
    )
    assert_close(actual, expected, atol=1e-6)


@pytest.mark.parametrize("is_training", [True, False])
def test_smoothed_labels_give_the_gradients_of_all_the_logits(is_training):
    assert_like_whole(Model(linear()).train(is_training), *batch(), label_smoothing=0.1)


@pytest.mark.parametrize(("ignored", "options"), [(-100, {}), (1, {"ignore_index": 1})])
@pytest.mark.parametrize(("reduction", "expected"), PYTORCH)
def test_ignored_targets_and_smoothing_are_as_in_pytorch(reduction, expected, ignored, options):
    logits, targets = mx.array([[1.0, 2, 4], [0, 3, 1], [2, -1, 0]]), mx.array([2, ignored, 2])
    options = options | {"reduction": reduction, "label_smoothing": 0.3}
    loss = chunked_cross_entropy(logits, nn.Identity(), targets, **options)
    assert_close(loss, mx.array(expected), atol=1e-6)


def test_an_unsigned_target_is_not_taken_for_the_ignored_one():
    targets = mx.array([256 - 100], mx.uint8)
    loss = chunked_cross_entropy(mx.zeros((1, 200)), nn.Identity(), targets)
    assert float(loss) == pytest.approx(math.log(200))


@pytest.mark.slow
@pytest.mark.parametrize("head", ["tied", "quantized"])
def test_a_compiled_step_follows_new_batches_and_weights(head, compiled):
    model = Model(HEADS[head]())
    step = mx.compile(
        lambda *x: differentiated(chunked_cross_entropy, model, *x), model.state, model.state
    )
    for _ in range(2):
        arrays = batch((2, 8))
        assert_close(step(*arrays), differentiated(whole, model, *arrays), atol=1e-6)
        model.apply(lambda x: 1.5 * x if x.dtype == mx.float32 else x)


def test_a_checkpointed_loss_has_the_same_gradients():
    head, (_, targets, weights) = linear().freeze(), batch()
    hidden = mx.random.normal((*targets.shape, WIDTH))
    actual = mx.grad(mx.checkpoint(lambda x: chunked_cross_entropy(x, head, targets, weights)))
    assert_close(actual(hidden), mx.grad(lambda x: whole(x, head, targets, weights))(hidden))


def test_the_weights_get_their_gradient():
    head, (_, targets, weights) = linear(), batch()
    hidden = mx.random.normal((*targets.shape, WIDTH))
    actual, expected = (
        mx.grad(lambda x, loss=loss: loss(hidden, head, targets, x))(weights)
        for loss in (chunked_cross_entropy, whole)
    )
    assert_close(actual, expected, atol=1e-6)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_gradient_belongs_to_the_dropout_mask_of_the_loss(reduction):
    head, targets = adapted(LoRALinear, linear(), dropout=0.5), batch()[1]
    hidden, direction = mx.random.normal((2, *targets.shape, WIDTH))
    head.lora_b *= 10

    def loss(x):
        mx.random.seed(1)
        return chunked_cross_entropy(x, head, targets, reduction=reduction).mean()

    traced = mx.value_and_grad(loss)
    slope = (traced(hidden + 0.01 * direction)[0] - traced(hidden - 0.01 * direction)[0]) / 0.02
    assert float((traced(hidden)[1] * direction).sum()) == pytest.approx(float(slope), abs=2e-4)


@pytest.mark.parametrize(("dtype", "weight"), [(mx.bfloat16, 1.0), (mx.float16, 1e-7)])
def test_half_precision_loses_no_more_than_its_rounding(dtype, weight):
    model, (tokens, targets, weights) = Model(linear()), batch((4, 32))
    model.set_dtype(dtype)
    hidden, head = model(tokens), model.head

    def gradients(loss, hidden):
        def scaled(hidden, parameters):
            head.update(parameters)
            return loss(hidden, head, targets, weight * weights, reduction="sum") / weight

        return mx.value_and_grad(scaled, (0, 1))(hidden, head.parameters())

    actual = tree_flatten(gradients(chunked_cross_entropy, hidden))
    assert [x.dtype for _, x in actual] == [mx.float32, dtype, dtype]
    head.set_dtype(mx.float32)
    for (_, x), (_, y) in zip(actual, tree_flatten(gradients(whole, hidden.astype(mx.float32)))):
        assert mx.linalg.norm(x - y) < mx.finfo(dtype).eps * mx.linalg.norm(y)


def test_a_heads_gradient_is_summed_over_the_chunks_in_float32():
    """In bfloat16, the first chunk's share would swallow each of the other 15."""
    head = nn.Linear(4, 2, bias=False)
    head.weight = mx.zeros((2, 4), mx.bfloat16)
    hidden, targets = mx.ones((16, 4), mx.bfloat16), mx.zeros(16, mx.int32)
    weights = mx.array([512.0] + [1.0] * 15)
    _, gradients = nn.value_and_grad(
        head, lambda: chunked_cross_entropy(hidden, head, targets, weights, reduction="sum")
    )()
    assert gradients["weight"][1].tolist() == [mx.array(527 / 2, mx.bfloat16).item()] * 4


@pytest.mark.parametrize("outside", [-1, VOCABULARY, 2**32])
def test_a_target_out_of_range_needs_a_weight_of_zero(outside):
    model, (tokens, targets, weights) = Model(linear()), batch()
    marked = mx.where(weights > 0, targets.astype(mx.int64), mx.array(outside, mx.int64))
    actual = differentiated(chunked_cross_entropy, model, tokens, marked, weights)
    assert_close(actual, differentiated(whole, model, tokens, targets, weights), atol=1e-6)
    unmasked = differentiated(chunked_cross_entropy, model, tokens, marked)
    assert math.isnan(unmasked["loss"]) and mx.isnan(unmasked["body.weight"]).all()


def test_with_no_weight_at_all_the_sum_is_zero_and_the_mean_is_nan():
    model, (tokens, targets, weights) = Model(linear()), batch()
    arguments = (chunked_cross_entropy, model, tokens, targets, 0 * weights)
    assert not any(x.any() for x in differentiated(*arguments, reduction="sum").values())
    assert math.isnan(differentiated(*arguments)["loss"])


@pytest.mark.parametrize("is_training", [True, False])
def test_a_gradient_that_cannot_be_given_is_an_error(is_training):
    head, targets = linear().freeze().train(is_training), batch()[1]
    hidden = mx.random.normal((*targets.shape, WIDTH))

    def of_temperature(temperature):
        return chunked_cross_entropy(hidden, head, targets, transform=lambda x: x / temperature)

    def of_frozen(weight):
        return chunked_cross_entropy(hidden, head.update({"weight": weight}), targets)

    first = mx.grad(lambda x: chunked_cross_entropy(x, head, targets))
    with pytest.raises(GradientError, match="no second derivative"):
        mx.grad(lambda x: first(x).square().sum())(hidden)
    for loss, array in ((of_temperature, mx.array(2.0)), (of_frozen, head.weight)):
        with pytest.raises(GradientError, match="not a trainable parameter of the head"):
            mx.grad(loss)(array)


def products(*outputs):
    graph = io.StringIO()
    mx.export_to_dot(graph, *outputs)
    return graph.getvalue().count('"Matmul"')


def test_only_the_products_that_are_needed_are_made(uncompiled):
    """There are 32 chunks, and one more product for the sample of one token."""
    head, targets = linear(), batch((4, 64))[1]
    hidden = mx.random.normal((*targets.shape, WIDTH))

    def loss(x):
        return chunked_cross_entropy(x, head, targets)

    assert products(loss(hidden)) == 32 + 1
    assert products(*mx.value_and_grad(loss)(hidden)) == 3 * 32 + 1
    head.freeze()
    assert products(*mx.value_and_grad(loss)(hidden)) == 2 * 32 + 1
    head.eval()
    assert products(mx.value_and_grad(loss)(hidden)[0]) == 32 + 1


@pytest.fixture
def on_the_cpu():
    """One of a GPU's command buffers would hold every chunk of so small a batch."""
    with mx.stream(mx.cpu):
        yield


@pytest.mark.parametrize("head", ["frozen", "trained", "validated", "per token"])
def test_the_peak_is_below_one_copy_of_the_logits(head, uncompiled, on_the_cpu):
    layer, hidden = nn.Linear(8, 4096), mx.random.normal((1024, 8))
    targets = mx.random.randint(0, 4096, (1024,))
    mx.eval((layer.freeze() if head == "frozen" else layer).parameters(), hidden, targets)

    def loss(x, parameters):
        options = {"reduction": "none", "label_smoothing": 0.1} if head == "per token" else {}
        return chunked_cross_entropy(x, layer.update(parameters), targets, **options).sum()

    run = loss if head == "validated" else mx.value_and_grad(loss, (0, 1))
    gc.collect()
    mx.synchronize()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    mx.eval(run(hidden, layer.trainable_parameters()))
    assert mx.get_peak_memory() - before < 1024 * 4096 * 4


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"head": nn.Embedding(5, 4).as_linear}, TypeError, "pass the embedding itself"),
        ({"head": mx.ones((5, 4))}, TypeError, "head must be a layer"),
        ({"hidden": mx.ones((2, 3, 4), mx.int32)}, ValueError, "floating-point"),
        ({"hidden": mx.ones((2, 0, 4))}, ValueError, "at least one token"),
        ({"hidden": mx.ones((2, 3, 7))}, ValueError, r"\(1,7\)"),
        ({"targets": mx.ones((2, 3))}, ValueError, "integer array .* of float32"),
        ({"targets": mx.ones((3, 2), mx.int32)}, ValueError, r"of shape \(2, 3\)"),
        ({"weights": mx.ones(3)}, ValueError, r"weights must be .* \(2, 3\)"),
        ({"weights": np.ones((2, 3))}, ValueError, "but is a ndarray"),
        ({"transform": mx.sum}, ValueError, "a row of logits for each token"),
        ({"transform": 30.0}, TypeError, "transform must be a function"),
        ({"reduction": "max"}, ValueError, "'mean', 'sum' or 'none'"),
        ({"ignore_index": 1.5}, TypeError, "ignore_index must be an integer"),
        ({"label_smoothing": 1.1}, ValueError, "from 0 to 1"),
        ({"label_smoothing": math.nan}, ValueError, "from 0 to 1"),
    ],
)
def test_bad_input_is_named(change, error, message):
    head = nn.Linear(4, 5)
    weight, targets = head.weight, mx.ones((2, 3), mx.int32)
    with pytest.raises(error, match=message):
        chunked_cross_entropy(
            **{"hidden": mx.ones((2, 3, 4)), "head": head, "targets": targets} | change
        )
    assert head.weight is weight


def test_a_masked_token_adds_nothing_even_if_its_loss_is_infinite():
    head, hidden = linear(), mx.random.normal((3, WIDTH))
    ban = mx.where(mx.arange(VOCABULARY) == 0, -mx.inf, 0.0)
    targets, weights = mx.array([1, 2, -100]), mx.array([1, 1, 0])
    loss = chunked_cross_entropy(hidden, head, targets, weights, transform=lambda x: x + ban)
    assert_close(loss, nn.losses.cross_entropy(head(hidden[:2]) + ban, targets[:2]).mean())


def test_a_float16_heads_gradient_does_not_overflow_in_a_chunk(uncompiled):
    head = nn.Linear(2, 4, bias=False)
    head.weight = mx.zeros((4, 2), mx.float16)
    hidden, targets = mx.full((8192, 2), 512, mx.float16), mx.zeros(8192, mx.int32)
    _, found = nn.value_and_grad(head, lambda: chunked_cross_entropy(hidden, head, targets))()
    assert found["weight"][:, 0].tolist() == [512 * (0.25 - 1), *[512 * 0.25] * 3]


def test_a_head_may_keep_its_layers_under_any_keys():
    class Head(nn.Module):
        def __init__(self):
            super().__init__()
            self.parts = {"0": linear(), "en.v1": linear()}

        def __call__(self, x):
            return self.parts["0"](x) + self.parts["en.v1"](x)

    head, hidden, targets = Head(), mx.random.normal((3, WIDTH)), mx.arange(3)
    assert_close(
        nn.value_and_grad(head, lambda: chunked_cross_entropy(hidden, head, targets))(),
        nn.value_and_grad(head, lambda: nn.losses.cross_entropy(head(hidden), targets).mean())(),
    )
