"""The rules that a job's aggregate.rule can choose."""

from edgefl.aggregation.aggregator import Aggregator
from edgefl.aggregation.bounded_mean import BoundedMean
from edgefl.aggregation.kept_updates import KeptUpdates
from edgefl.aggregation.krum import Krum
from edgefl.aggregation.norm_bound import NormBound
from edgefl.aggregation.settings import AggregateSettings
from edgefl.aggregation.trimmed_mean import Median, TrimmedMean
from edgefl_models.weights import Shapes

COMPARING_RULES: dict[str, type[KeptUpdates]] = {
    "median": Median,
    "trimmed-mean": TrimmedMean,
    "krum": Krum,
}


def make_aggregator(settings: AggregateSettings, shapes: Shapes, bound: NormBound) -> Aggregator:
    if settings.rule == "mean":
        return BoundedMean(shapes, bound)
    return COMPARING_RULES[settings.rule](shapes, bound, settings.bad_share)
