"""Trains a digit classifier as a config file says, through `Updater`."""

import argparse
import math
import tomllib
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
from digits import accuracy, load_digits, loss_fn

import mlx_optim as optim
from mlx_optim.options import checks

SETTINGS = {
    "num_epochs": checks.Integer(1),
    "batch_size": checks.Integer(1),
    "learning_rate": checks.non_negative,
    "warmup_epochs": checks.non_negative,
    "frozen": lambda name, selector: selector,
}


def read_config(path):
    config = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    if missing := [name for name in SETTINGS if name not in config]:
        raise ValueError(f"it lacks {', '.join(missing)}")
    return config | {name: check(name, config[name]) for name, check in SETTINGS.items()}


def warmup_then_cosine(warmup_epochs, num_epochs):
    def dynamic_learning_rate(*, learning_rate, epoch_continuous, **_):
        warmup = min(1, epoch_continuous / warmup_epochs) if warmup_epochs else 1
        return learning_rate * warmup * (1 + math.cos(math.pi * epoch_continuous / num_epochs)) / 2

    return dynamic_learning_rate


def build_updater(config, model):
    if config["frozen"]:
        optim.parameters.disable_optimization(model, config["frozen"])
    schedule = warmup_then_cosine(config["warmup_epochs"], config["num_epochs"])
    rest = {key: value for key, value in config.items() if key != "warmup_epochs"}
    return optim.training.Updater(config=rest | {"dynamic_learning_rate": schedule}, network=model)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", nargs="?", type=Path, default=Path(__file__).with_suffix(".toml"))
    parser.add_argument("--epochs", type=int, help="in place of the config's num_epochs")
    arguments = parser.parse_args(argv)

    mx.random.seed(0)
    model = nn.Sequential(
        nn.Linear(64, 128),
        nn.LayerNorm(128),
        nn.ReLU(),
        nn.Linear(128, 64),
        nn.ReLU(),
        nn.Linear(64, 10),
    )
    try:
        config = read_config(arguments.config)
        config["num_epochs"] = arguments.epochs or config["num_epochs"]
        updater = build_updater(config, model)
    except (OSError, ValueError) as error:
        parser.error(f"{arguments.config}: {error}")

    images, labels, test_images, test_labels = load_digits()
    batches = math.ceil(len(images) / config["batch_size"])
    loss_and_gradients = nn.value_and_grad(model, loss_fn)
    for epoch in range(config["num_epochs"]):
        order = mx.random.permutation(len(images))
        for index in range(batches):
            updater.set_current_train_step(
                global_train_step=epoch * batches + index,
                epoch=epoch + 1,
                epoch_continuous=epoch + index / batches,
            )
            batch = order[index::batches]
            loss, gradients = loss_and_gradients(model, images[batch], labels[batch])
            updater.step(gradients)
            mx.eval(loss, model.parameters(), updater.optimizer.state)
        lr = updater.get_effective_learning_rate()
        print(f"Epoch {epoch + 1}: loss {loss.item():.4f}, learning rate {lr:.2e}")

    score = accuracy(model, test_images, test_labels)
    print(f"Held-out accuracy: {score:.1%}")
    return score


if __name__ == "__main__":
    main()
