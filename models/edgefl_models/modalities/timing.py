"""A job's rules for the times of a series, as its spec holds them."""

from msgspec.structs import replace

from edgefl_models.data import Table
from edgefl_models.data.table import Timing
from edgefl_models.data.times import measure_clock
from edgefl_models.spec import ModelSpec

TIME_STEPS = "time-steps"  # a spec's feature: what the sample showed of its clock


def with_timing(spec: ModelSpec, sample: Table | None) -> ModelSpec:
    data = spec.data
    if not (data.time and data.window):
        return spec
    clock = measure_clock(sample, data.group, data.window) if sample and sample.rows else {}
    return replace(spec, features=spec.features | {TIME_STEPS: clock})


def timing_of(spec: ModelSpec, numbers: tuple[str, ...]) -> Timing | None:
    """None for a job that names no data.time, or that is older than these rules."""
    data = spec.data
    if (clock := spec.features.get(TIME_STEPS)) is None:
        return None
    timing = Timing(**clock, inputs=numbers, group=data.group, window=data.window or 0)
    return timing.with_fill(data.fill)
