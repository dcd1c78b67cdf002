"""One order for all collectives of this process, whatever is evaluated, and when.

Each collective depends on the one before it through `ORDER`. Every `Sharded` has that among its
captured state, so the chain also runs through compiled steps.
"""

import atexit
from functools import cache

import mlx.core as mx

from mlx_optim.errors import GradientError
from mlx_optim.quirks.capture import Captured

ORDER = Captured(last=mx.array(0), agreed=mx.array(True))


def require_agreement() -> None:
    """Raise if the ranks disagreed in a compiled step, which could only skip its update."""
    if not ORDER["agreed"]:
        ORDER["agreed"] = mx.array(True)
        raise GradientError(
            "The ranks did not make the same call with gradients for the same parameters, so a "
            "compiled step left its update out. Pass zeros for a parameter that a rank did not use."
        )


def catch_up() -> None:
    """Run the collectives that this rank has not evaluated. Another may be waiting for them."""
    try:
        mx.eval(ORDER)
    except (ValueError, RuntimeError):  # placeholders, from an exception inside `mx.compile`
        ORDER.update(last=mx.array(0), agreed=mx.array(True))
    require_agreement()


@cache
def catch_up_at_exit() -> None:
    atexit.register(catch_up)
