"""Writes `tests/data/torch_names/`: files of optimizers that were built by PyTorch's names.

Run it with version 0.1 on `PYTHONPATH`, in which those names had other rules.
"""

import json
from pathlib import Path

import mlx.core as mx

import mlx_optim as optim

DATA = Path(__file__).parent.parent / "tests" / "data"
RUNS = {
    "adafactor": ("Adafactor", {"lr": 0.6, "weight_decay": 0.1}),
    "adafactor-relative": ("Adafactor", {"weight_decay": 0.1}),
    "adamax": ("Adamax", {}),
    "asgd": ("ASGD", {"t0": 1}),
    "muon": ("Muon", {"lr": 0.1}),
    "radam": ("RAdam", {"lr": 0.1, "weight_decay": 0.1}),
    "sgd": ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.5}),
}


def main():
    assert optim.__version__ == "0.1.0"
    record, lines = json.loads((DATA / "pytorch.json").read_text()), []
    (folder := DATA / "torch_names").mkdir(exist_ok=True)
    for stem, (name, options) in RUNS.items():
        run = {"name": f"torch.optim.{name}", "options": options}
        model = {key: mx.array(x) for key, x in record["start"].items()}
        optimizer = optim.get_optimizer(run["name"], None, options)
        for moment, steps in (("saved", slice(3)), ("later", slice(3, 5))):
            for gradients in record["gradients"][steps]:
                optimizer.update(model, {key: mx.array(x) for key, x in gradients.items()})
            run[moment] = {key: x.tolist() for key, x in model.items()}
            if moment == "saved":
                optimizer.save(folder / f"{stem}.safetensors")
        lines.append(f'"{stem}.safetensors": {json.dumps(run)}')
    (folder / "runs.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
