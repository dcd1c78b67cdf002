"""What each of the two ranks of `test_diagnose.py` runs."""

import json
import sys
from pathlib import Path

import mlx.core as mx

import mlx_optim as optim
from mlx_optim.distributed import Sharded

mx.disable_compile()
group = mx.distributed.init(strict=True, backend="ring")
optimizer = Sharded(optim.Sgd(1e-4, momentum=0.5), group)
model = {name: mx.ones(4, mx.bfloat16) for name in "ab"}
gradients = {name: mx.full(4, 1 + 2 * group.rank(), mx.bfloat16) for name in "ab"}
optimizer.update(model, gradients)
found = optimizer.diagnose(model, gradients).values()
optimizer.update(model, gradients)
mx.eval(model, optimizer.state)
report = {
    "updates": [each.update_rms.item() for each in found],
    "gradients": [each.gradient_rms.item() for each in found],
    "step": optimizer.step.item(),
}
Path(sys.argv[1], f"rank{group.rank()}").write_text(json.dumps(report))
