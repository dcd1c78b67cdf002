"""Data-parallel training with the optimizer's state divided between the ranks.

After `pip install ".[demo]"`, on this machine or on several Macs:

    mlx.launch -n 2 python examples/sharded.py
    mlx.launch --hostfile hosts.json python examples/sharded.py
"""

import argparse

import mlx.core as mx
import mlx.nn as nn
from digits import accuracy, load_digits, loss_fn

import mlx_optim as optim


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--save", help="a checkpoint to write, which loads on any number of ranks")
    args = parser.parse_args(argv)

    group = mx.distributed.init()
    images, labels, test_images, test_labels = load_digits()
    mx.random.seed(0)  # the same weights on every rank
    blocks = [nn.Sequential(nn.Linear(64, 64), nn.ReLU()) for _ in range(2)]
    model = nn.Sequential(*blocks, nn.Linear(64, 10))
    mx.random.seed(1 + group.rank())  # but different batches

    clip = optim.transforms.clip_by_global_norm(1.0)
    adamw = optim.AdamW(1e-2, bias_correction=True, transforms=[clip], skip_nonfinite=True)
    optimizer = optim.distributed.Sharded(adamw, group)
    step = optim.training.compile_step(model, optimizer, loss_fn)
    for _ in range(args.steps):
        batch = mx.random.randint(0, len(images), (32,))
        mx.eval(step(images[batch], labels[batch]), model.parameters(), optimizer.state)

    if args.save:
        optim.checkpoint.save(args.save, model=model, optimizer=optimizer)  # on every rank
    print(f"Rank {group.rank()} holds {optimizer.memory(model):,} bytes of state.")
    if group.rank() == 0:
        print(f"Held-out accuracy: {accuracy(model, test_images, test_labels):.1%}")


if __name__ == "__main__":
    main()
