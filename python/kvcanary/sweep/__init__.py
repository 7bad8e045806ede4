"""Plans that check a whole prefix tree, so that prefixes which no request is reading are covered too."""

from kvcanary.sweep._build import build_verify_plan_radix_sweep
from kvcanary.sweep._scheduler import SweepScheduler

__all__ = ["SweepScheduler", "build_verify_plan_radix_sweep"]
