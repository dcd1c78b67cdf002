"""The optimizers that `choosing` compares, each with the rate at which its sweep starts."""

from dataclasses import dataclass, field

import mlx_optim as optim
from mlx_optim.schedules import join_schedules, linear_schedule

WARM_UP = 0.2


@dataclass(frozen=True)
class Entrant:
    kind: str
    rate: float
    options: dict = field(default_factory=dict)
    spacing: float = 2.0
    """The factor between neighbouring rates of the sweep."""
    swept_at: float = 1.0
    """The length of the sweep's runs, as a share of AdamW's. The best rate depends on it."""

    def build(self, model, peak, steps):
        kind, rising = getattr(optim, self.kind), max(1, int(WARM_UP * steps))
        if self.kind.startswith("ScheduleFree"):
            return kind(peak, warmup_steps=rising, **self.options)
        ramps = [linear_schedule(0, peak, rising), linear_schedule(peak, 0, max(1, steps - rising))]
        lr = join_schedules(ramps, [rising])
        if issubclass(kind, optim.Muon):
            return optim.muon_with_adamw(model, lr, lr, muon=kind, **self.options)
        return kind(lr, **self.options)


def _adamw(rate, betas, **options):
    return Entrant("AdamW", rate, {"bias_correction": True, "betas": betas} | options, 2**0.5)


def _muon(rate=0.05, kind="Muon", **options):
    return Entrant(kind, rate, {"momentum": 0.8, "betas": (0.6, 0.95)} | options, swept_at=0.6)


BASELINES = {
    "AdamW": _adamw(0.006, (0.9, 0.999)),
    "AdamW, betas (0.8, 0.95)": _adamw(0.012, (0.8, 0.95)),
    "AdamW, betas (0.6, 0.95)": _adamw(0.012, (0.6, 0.95)),
    "AdamW, betas (0.3, 0.95)": _adamw(0.012, (0.3, 0.95)),
}
"""The best of these is tuned AdamW."""

_POLAR, _RMS = {"ns_coefficients": "polar_express"}, {"scale_by": "adamw_rms"}

ENTRANTS = BASELINES | {
    "Muon, tuned": _muon(),
    "Muon, tuned, adamw_rms": _muon(0.025, **_RMS),
    "Muon, tuned, polar_express": _muon(**_POLAR),
    "NorMuon, tuned": _muon(kind="NorMuon"),
    "NorMuon, tuned, adamw_rms, polar_express": _muon(0.025, "NorMuon", **_RMS, **_POLAR),
    "Muon, tuned, decay 0.1": _muon(weight_decay=0.1),
    "Muon, tuned, cautious decay 0.1": _muon(weight_decay=0.1, cautious_decay=True),
    "Muon": Entrant("Muon", 0.03, swept_at=0.6),
    "SOAP, betas (0.8, 0.95)": Entrant("SOAP", 0.02, {"betas": (0.8, 0.95)}, swept_at=0.6),
    "ScheduleFreeAdamW": Entrant("ScheduleFreeAdamW", 0.015),
    "AdamW, cautious": Entrant("AdamW", 0.008, {"bias_correction": True, "cautious": True}),
    "Adafactor": Entrant("Adafactor", 0.06, {"relative_step": False}),
    "AdEMAMix": Entrant("AdEMAMix", 0.006),
    "LAMB": Entrant("LAMB", 0.015),
    "Prodigy": Entrant("Prodigy", 0.5, {"safeguard_warmup": True, "bias_correction": True}),
    "Sgd, momentum 0.9": Entrant("Sgd", 0.2, {"momentum": 0.9}),
    "Lion": Entrant("Lion", 0.002, {"betas": (0.9, 0.99)}),
}
