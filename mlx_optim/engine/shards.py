"""Makes the update of a sharded tensor give the same values as that of the whole tensor."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import mlx.core as mx

from mlx_optim.engine.request import Request
from mlx_optim.errors import BuildError
from mlx_optim.kernels import Rule, Slots, global_norm
from mlx_optim.kernels.rule import Outcome
from mlx_optim.options.values import Values, Variant
from mlx_optim.precision.blocks import BLOCK
from mlx_optim.precision.slots import Shape, Slot
from mlx_optim.transforms.base import Context, Transform, run
from mlx_optim.transforms.standard import clip_by_value
from mlx_optim.tree.shards import Sharding


def norm_over_ranks(
    request: Request, positions: Sequence[int], gradients: list[mx.array], is_captured: bool
) -> mx.array:
    """The norm of these gradients, equal on all ranks. A replicated tensor counts once."""
    shards, wholes = list[mx.array](), list[mx.array]()
    for at in positions:
        (shards if request.paths[at] in request.shardings else wholes).append(gradients[at])
    sharding, own = any_sharding(request), [global_norm(shards, is_captured)] if shards else []
    if wholes:
        own.append(global_norm(wholes, is_captured) / math.sqrt(sharding.ranks))
    return global_norm([sharding.of_all_ranks(mx.stack(own))], is_captured)


def any_sharding(request: Request) -> Sharding:
    """Any one of the request's shardings. All have the same distributed group."""
    return next(iter(request.shardings.values()))


def transformed(
    transform: Transform, gradients: list[mx.array], context: Context, request: Request
) -> list[mx.array]:
    """Apply a transform. Unless it is `clip_by_value`, it is given the gathered whole tensors."""
    if isinstance(transform, clip_by_value):
        return run(transform, gradients, context)
    shardings = list(map(request.shardings.get, request.paths))

    def whole(arrays: list[mx.array]) -> list[mx.array]:
        return [each.gather(x) if each else x for each, x in zip(shardings, arrays)]

    results = run(
        transform, whole(gradients), replace(context, parameters=whole(request.parameters))
    )
    return [each.cut(x) if each else x for each, x in zip(shardings, results)]


def rule_for(rule: type[Rule], variant: Variant, sharding: Sharding) -> tuple[type[Rule], Variant]:
    """Return the rule and variant that update a shard.

    Quantized state becomes bfloat16 unless the shard's blocks are also blocks of the whole tensor,
    since a checkpoint could not store other blocks exactly.
    """
    if Values(variant).precision in ("int8", "int4") and not sharding.has_runs_of(BLOCK):
        variant = variant.with_flags({"precision": "bfloat16"})
    if rule.is_elementwise(Values(variant)):
        return rule, variant
    if rule.period(Values(variant)) is not None:
        raise _refusal(rule)
    return _on_whole_tensors(rule, sharding, type(sharding.group)), variant  # type: ignore[arg-type]


def _refusal(rule: type[Rule]) -> BuildError:
    return BuildError(
        f"{rule.__name__} cannot train a model whose weights are sharded: its state cannot be "
        "divided as they are. Use another optimizer, or keep the weights whole and use Sharded."
    )


@lru_cache(maxsize=1024)
def _on_whole_tensors(rule: type[Rule], sharding: Sharding, _: type) -> type[Rule]:
    """Every rank runs the rule on the whole tensor, and keeps its shard of the results.

    Slots with the tensor's shape are sharded too. Each rank keeps all of any other slot. The
    group's type is in the cache's key, since `lora --plan` passes a fake group.
    """

    def is_sharded(array: mx.array, shape: Shape) -> bool:
        return array.shape == shape and array.dtype != mx.uint32  # uint32 is a random key

    def whole(g: mx.array, p: mx.array, s: Slots) -> tuple[mx.array, mx.array, Slots]:
        slots = {
            n: sharding.gather(x) if is_sharded(x, sharding.shape) else x for n, x in s.items()
        }
        return sharding.gather(g), sharding.gather(p), slots

    class OnWholeTensors(Rule):
        STACKABLE = False
        _GATHERS = True

        @classmethod
        def slots(cls, shape: Shape, o: Values) -> dict[str, Slot]:
            slots = rule.slots(sharding.whole_shape, o)
            arrays = {name: slot for name, slot in slots.items() if slot.kind != "random_key"}
            if any(slot.shape == shape for slot in arrays.values()):  # it would look sharded
                raise _refusal(rule)
            shaped = [name for name, slot in arrays.items() if slot.shape == sharding.whole_shape]
            return slots | {name: replace(slots[name], shape=shape) for name in shaped}

        @classmethod
        def rule(cls, g: mx.array, p: mx.array, s: Slots, o: Values) -> Outcome:
            change, new = rule.rule(*whole(g, p, s), o)
            shaped = [name for name, x in new.items() if is_sharded(x, sharding.whole_shape)]
            return sharding.cut(change), new | {name: sharding.cut(new[name]) for name in shaped}

        @classmethod
        def measure(cls, g: mx.array, p: mx.array, s: Slots, o: Values) -> dict[str, mx.array]:
            return {n: x / sharding.ranks for n, x in rule.measure(*whole(g, p, s), o).items()}

    OnWholeTensors.__name__, OnWholeTensors.EXACT_WEIGHTS = rule.__name__, rule.EXACT_WEIGHTS
    return OnWholeTensors
