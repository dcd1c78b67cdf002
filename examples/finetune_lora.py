"""Fine-tunes a Hugging Face model with LoRA through mlx-lm's own trainer, and resumes exactly.

It needs the `lm` extra. Stop it at any moment, and run the same command again with --resume.
"""

import argparse
import itertools
import json
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import mlx.core as mx
import mlx_lm
from mlx_lm.tuner import trainer
from mlx_lm.tuner.callbacks import TrainingCallback
from mlx_lm.tuner.utils import linear_to_lora_layers

from mlx_optim import BuildError, CheckpointError, checkpoint, schedules, transforms
from mlx_optim.registry import get_optimizer

HELD_OUT_BATCHES = 4
FREE_ON_RESUME = ("resume", "stop_after", "save_every", "out")


def parse(argv):
    parser = argparse.ArgumentParser(description=__doc__)
    option = parser.add_argument
    option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    option("--text", help="a text file; the default is Python's own reference manual")
    option("--out", type=Path, default=Path("adapters"), help="for the adapters and checkpoint")
    option("--optimizer", default="adamw", help="any name that get_optimizer knows")
    option("--lr", type=float, default=1e-3)
    option("--steps", type=positive, default=200)
    option("--warmup", type=int, default=5)
    option("--clip", type=float, default=1.0, help="the largest global norm of the gradients")
    option("--batch-size", type=positive, default=2)
    option("--length", type=positive, default=32, help="tokens in a sequence")
    option("--layers", type=positive, default=4, help="how many of the last layers to adapt")
    option("--rank", type=positive, default=8)
    option("--dtype", choices=["float32", "bfloat16", "float16"], help="default: the model's own")
    option("--seed", type=int, default=0)
    option("--save-every", type=positive, default=10)
    option("--stop-after", type=positive, help="stop early at this step, as if interrupted")
    option("--resume", action="store_true", help="continue from the checkpoint in --out")
    return parser.parse_args(argv)


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def load_model(args):
    """The model with LoRA layers, its tokenizer, and what mlx-lm needs to load the adapters."""
    model, tokenizer = mlx_lm.load(args.model)
    if args.dtype:
        model.set_dtype(getattr(mx, args.dtype))
    model.freeze()
    mx.random.seed(args.seed)
    lora = {"rank": args.rank, "scale": 2.0, "dropout": 0.05}
    linear_to_lora_layers(model, args.layers, lora)
    return model, tokenizer, {"num_layers": args.layers, "lora_parameters": lora}


def load_sequences(args, tokenizer):
    """The text as rows of tokens: those to train on, and those held out."""
    text = Path(args.text).read_text("utf-8") if args.text else "\n".join(topics.values())
    tokens = tokenizer.encode(text, verbose=False)
    width, held_out = args.length + 1, HELD_OUT_BATCHES * args.batch_size
    count = len(tokens) // width
    if count < held_out + args.batch_size:
        raise SystemExit(f"The text has only {len(tokens)} tokens, too few for these batches.")
    rows = mx.array(tokens[: count * width]).reshape(count, width)
    rows = mx.random.permutation(rows, key=mx.random.key(args.seed))
    return rows[held_out:], rows[:held_out]


def batches(dataset, batch_size, start=0, **_):
    """Yield batches from step `start` on. Each depends only on its step, so a run can resume."""
    spans = mx.array([[0, dataset.shape[1] - 1]] * batch_size)
    for step in itertools.count(start):
        epoch, index = divmod(step, len(dataset) // batch_size)
        order = mx.random.permutation(len(dataset), key=mx.random.key(epoch))
        yield dataset[order[index * batch_size : (index + 1) * batch_size]], spans


def held_out_loss(model, rows, args):
    return trainer.evaluate(model, rows, args.batch_size, HELD_OUT_BATCHES, iterate_batches=batches)


def build_optimizer(args, model):
    config = {
        "lr": schedules.warmup_cosine(args.lr, args.warmup, args.steps),
        "transforms": [transforms.clip_by_global_norm(args.clip)],
        "skip_nonfinite": True,
    }
    return get_optimizer(args.optimizer, model, config)


class Progress(TrainingCallback):
    """Records each step's loss, and saves the run. A skipped step has still used its batch."""

    def __init__(self, args, model, optimizer):
        self.file = args.out / "run.safetensors"
        self.run = {"model": model, "optimizer": optimizer}
        self.settings = {k: v for k, v in vars(args).items() if k not in FREE_ON_RESUME}
        self.save_every, self.last = args.save_every, min(args.stop_after or args.steps, args.steps)
        self.losses = []

    def resume(self):
        if not self.file.exists():
            raise CheckpointError(f"There is no {self.file} to resume from.")
        saved = checkpoint.load(self.file, random_state=False)["settings"]
        if changed := {k: v for k, v in saved.items() if self.settings.get(k) != v}:
            raise CheckpointError(f"The run was saved with other arguments: {changed}.")
        self.losses = list(map(float, checkpoint.load(self.file, **self.run)["losses"]))

    def on_train_loss_report(self, report):
        self.losses.append(report["train_loss"])
        if len(self.losses) % self.save_every == 0 or len(self.losses) == self.last:
            # JSON has no NaN, which is the loss of a skipped step.
            extra = {"settings": self.settings, "losses": list(map(repr, self.losses))}
            checkpoint.save(self.file, **self.run, extra=extra, trainable_only=True)


def main(argv=None):
    """Returns every step's loss, and the held-out loss before and after this part of the run."""
    args = parse(argv)
    model, tokenizer, adapter_config = load_model(args)
    rows, held_out = load_sequences(args, tokenizer)
    try:
        optimizer = build_optimizer(args, model)
        progress = Progress(args, model, optimizer)
        if args.resume:
            progress.resume()
    except (BuildError, CheckpointError) as error:
        raise SystemExit(str(error)) from None
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "adapter_config.json").write_text(json.dumps(adapter_config))

    start, before = len(progress.losses), held_out_loss(model, held_out, args)
    training = trainer.TrainingArgs(
        batch_size=args.batch_size,
        iters=max(progress.last - start, 0),
        steps_per_report=1,
        steps_per_save=args.steps + 1,  # the checkpoint already holds the adapters
        adapter_file=args.out / "adapters.safetensors",
    )
    trainer.train(
        model,
        optimizer,
        rows,
        args=training,
        iterate_batches=partial(batches, start=start),
        training_callback=progress,
    )
    after, skipped = held_out_loss(model, held_out, args), optimizer.metrics["skipped_steps"].item()
    print(f"Held-out loss {before:.6f} at step {start}, {after:.6f} at step {len(progress.losses)}")
    print(f"Skipped {skipped} steps. The adapters are in {args.out}.")
    return progress.losses, before, after


if __name__ == "__main__":
    main()
