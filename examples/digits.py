"""Trains a classifier of handwritten digits. Stop it at any moment, and run it again to go on."""

import sys

import mlx.core as mx
import mlx.nn as nn
import sklearn.datasets
from sklearn.model_selection import train_test_split

import mlx_optim as optim
from mlx_optim.run import RunConfig, Trainer


def load_digits():
    """Training images and labels, then held-out ones. An image is 64 values in [0, 1]."""
    images, labels = sklearn.datasets.load_digits(return_X_y=True)
    parts = train_test_split(images / 16, labels, test_size=0.2, random_state=0, stratify=labels)
    train_images, test_images, train_labels, test_labels = map(mx.array, parts)
    return train_images, train_labels, test_images, test_labels


def accuracy(model, images, labels):
    return mx.mean(model(images).argmax(axis=1) == labels).item()


def loss_fn(model, images, labels):
    return nn.losses.cross_entropy(model(images), labels, label_smoothing=0.1, reduction="mean")


def main(folder="runs/digits", iters=600):
    mx.random.seed(0)
    images, labels, *held_out = load_digits()
    batches = [(images[at : at + 64], labels[at : at + 64]) for at in range(0, len(images), 64)]
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 10))
    optimizer = optim.AdamW(
        lr=optim.schedules.warmup_cosine(1e-2, warmup_steps=10, total_steps=iters),
        bias_correction=True,
        transforms=[optim.transforms.clip_by_global_norm(1.0)],
        skip_nonfinite=True,
    )
    config = RunConfig(folder=folder, iters=iters, save_every=50, steps_per_report=100, resume=True)
    Trainer(model, optimizer, loss_fn, batches, config, validation=[held_out]).train()
    print(f"Held-out accuracy: {(score := accuracy(model.eval(), *held_out)):.1%}")
    return score


if __name__ == "__main__":
    main(*sys.argv[1:2])
