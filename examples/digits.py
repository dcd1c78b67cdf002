"""Trains a small classifier on scikit-learn's handwritten digits. `make demo` runs it."""

import argparse

import mlx.core as mx
import mlx.nn as nn
import sklearn.datasets
from sklearn.model_selection import train_test_split
from tqdm import trange

import mlx_optim as optim

BATCH = 64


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


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=30)
    epochs = parser.parse_args(argv).epochs

    mx.random.seed(0)
    images, labels, test_images, test_labels = load_digits()
    batches = len(images) // BATCH
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 10))
    optimizer = optim.AdamW(
        lr=optim.schedules.warmup_cosine(1e-2, warmup_steps=10, total_steps=epochs * batches),
        bias_correction=True,
        transforms=[optim.transforms.clip_by_global_norm(1.0)],
        groups={"*.bias": {"weight_decay": 0.0}},
        skip_nonfinite=True,
    )
    step = optim.training.compile_step(model, optimizer, loss_fn)

    for _ in (progress := trange(epochs, unit="epoch")):
        for batch in mx.random.permutation(len(images))[: batches * BATCH].reshape(batches, BATCH):
            loss = step(images[batch], labels[batch])
            mx.eval(loss, model.parameters(), optimizer.state)
        progress.set_postfix(loss=f"{loss.item():.3f}")

    score = accuracy(model.eval(), test_images, test_labels)
    print(f"Held-out accuracy: {score:.1%}")
    return score


if __name__ == "__main__":
    main()
