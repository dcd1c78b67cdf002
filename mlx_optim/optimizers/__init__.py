"""One file for each rule.

Written by tools/generate_builders.py; run `make builders` rather than editing it.
"""

from mlx_optim.optimizers.adadelta import AdaDelta
from mlx_optim.optimizers.adafactor import Adafactor
from mlx_optim.optimizers.adagrad import AdaGrad
from mlx_optim.optimizers.adam import Adam, AdamW
from mlx_optim.optimizers.adamax import Adamax
from mlx_optim.optimizers.adamp import AdamP
from mlx_optim.optimizers.ademamix import AdEMAMix
from mlx_optim.optimizers.asgd import ASGD
from mlx_optim.optimizers.lamb import LAMB
from mlx_optim.optimizers.langevin import PSGLD, SGLD
from mlx_optim.optimizers.lbfgs import LBFGS
from mlx_optim.optimizers.lion import Lion
from mlx_optim.optimizers.muon import Muon, NorMuon
from mlx_optim.optimizers.nadam import NAdam
from mlx_optim.optimizers.novograd import Novograd
from mlx_optim.optimizers.prodigy import Prodigy
from mlx_optim.optimizers.radam import RAdam
from mlx_optim.optimizers.rmsprop import RmsProp
from mlx_optim.optimizers.rprop import Rprop
from mlx_optim.optimizers.schedule_free import ScheduleFreeAdamW, ScheduleFreeSgd
from mlx_optim.optimizers.sgd import Sgd
from mlx_optim.optimizers.soap import SOAP
from mlx_optim.optimizers.sparse_adam import SparseAdam

__all__ = [
    "ASGD",
    "LAMB",
    "LBFGS",
    "PSGLD",
    "SGLD",
    "SOAP",
    "AdEMAMix",
    "AdaDelta",
    "AdaGrad",
    "Adafactor",
    "Adam",
    "AdamP",
    "AdamW",
    "Adamax",
    "Lion",
    "Muon",
    "NAdam",
    "NorMuon",
    "Novograd",
    "Prodigy",
    "RAdam",
    "RmsProp",
    "Rprop",
    "ScheduleFreeAdamW",
    "ScheduleFreeSgd",
    "Sgd",
    "SparseAdam",
]
