"""Fine-tunes all the weights of a real model's last layers, at each precision."""

import sys
from pydoc_data.topics import topics

import mlx.core as mx
import mlx.nn as nn
import mlx_lm
import numpy as np
from mlx.utils import tree_map

from benchmarks.precision import adamw_setups
from benchmarks.report import parser_for, publish

LENGTH, HELD_OUT = 64, 48


class Tail(nn.Module):
    """The layers that learn. They compute in float32, so that only the optimizer differs."""

    def __init__(self, layers):
        super().__init__()
        self.layers = layers

    def __call__(self, hidden):
        weights = self.parameters()
        self.set_dtype(mx.float32)
        for layer in self.layers:
            hidden = layer(hidden, "causal")
        self.update(weights)
        return hidden


def passages(tokenizer, count):
    """Rows of tokens from Python's reference manual, in a fixed order, without repeated lines."""
    lines = dict.fromkeys(line for name in sorted(topics) for line in topics[name].splitlines())
    tokens = np.array(tokenizer.encode("\n".join(lines), verbose=False))
    rows = tokens[: len(tokens) // (LENGTH + 1) * (LENGTH + 1)].reshape(-1, LENGTH + 1)
    if count > len(rows):
        raise SystemExit(f"The text has {len(rows)} passages, and this run needs {count}.")
    return mx.array(np.random.default_rng(0).permutation(rows)[:count])


def through_frozen_layers(body, rows, learning):
    """Their output is the same for every setup, so it is computed once."""
    outputs = []
    for start in range(0, len(rows), 16):
        hidden = body.embed_tokens(rows[start : start + 16, :-1])
        for layer in body.layers[:-learning]:
            hidden = layer(hidden, "causal")
        mx.eval(hidden)
        outputs.append(hidden)
    return mx.concatenate(outputs)


class Task:
    """A model's last layers, which learn one passage after another."""

    def __init__(self, args):
        model, tokenizer = mlx_lm.load(args.model)
        model.set_dtype(mx.bfloat16)  # so that every setup starts from the very same values
        model.set_dtype(mx.float32)
        self.steps, self.batch, self.body = args.steps, args.batch, model.model
        self.rows = passages(tokenizer, HELD_OUT + args.steps * args.batch)
        self.head = model.lm_head if "lm_head" in model else self.body.embed_tokens.as_linear
        self.hidden = through_frozen_layers(self.body, self.rows, args.layers)
        self.tail = Tail(self.body.layers[-args.layers :])
        self.start = self.tail.parameters()

    def loss(self, first, count):
        rows = slice(first, first + count)
        logits = self.head(self.body.norm(self.tail(self.hidden[rows])))
        return nn.losses.cross_entropy(logits, self.rows[rows, 1:], reduction="mean")

    def held_out_loss(self):
        return np.mean([self.loss(first, 4).item() for first in range(0, HELD_OUT, 4)])

    def train(self, optimizer, dtype, spoil=lambda step, gradients: gradients):
        """From the first weights to the held-out loss."""
        self.tail.update(tree_map(lambda weight: weight.astype(dtype), self.start))
        loss_and_grad = nn.value_and_grad(self.tail, self.loss)
        for step in range(self.steps):
            _, gradients = loss_and_grad(HELD_OUT + step * self.batch, self.batch)
            optimizer.update(self.tail, spoil(step, gradients))
            mx.eval(self.tail.parameters(), optimizer.state)
        return self.held_out_loss()


def parser_for_task(description):
    parser = parser_for(description)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--lr", type=float, default=1e-5)
    return parser


def main(argv=None):
    parser = parser_for_task(__doc__)
    parser.add_argument("--bias-correction", action="store_true", help="off, as in mlx-lm")
    args = parser.parse_args(argv)

    task = Task(args)
    before, after = task.held_out_loss(), {}
    for name, (dtype, make) in adamw_setups().items():
        print(name, file=sys.stderr)
        optimizer = make(args.lr)
        optimizer.bias_correction = args.bias_correction
        after[name] = task.train(optimizer, dtype)
        if dtype == mx.float32:
            gain = before - after[name]
            task.tail.set_dtype(mx.bfloat16)
            after["the same, rounded to bfloat16 at the end"] = task.held_out_loss()
    results = [
        {"setup": name, "held-out loss before": f"{before:.4f}", "after": f"{value:.4f}"}
        | {"of float32's gain": f"{(before - value) / gain:.1%}"}
        for name, value in after.items()
    ]
    publish(args.out, "finetune", [results], results)


if __name__ == "__main__":
    main()
