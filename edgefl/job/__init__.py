"""A job's settings: what to learn, and how the fleet goes about it."""

from typing import Annotated

from msgspec import Meta, Struct, structs

from edgefl.aggregation.settings import AggregateSettings
from edgefl.codecs.exchange import ExchangeSettings
from edgefl.harness.faults import Faults
from edgefl.method_settings import (
    ONE_SHOT,
    POOLED_EXPERTS,
    SPLIT,
    OneShotSettings,
    PooledSettings,
    SplitSettings,
)
from edgefl.privacy.settings import PrivacySettings
from edgefl.simulation.byzantine import ByzantineDevices
from edgefl_models.settings import DataSettings, ModelSettings, TrainSettings

MAX_DEVICES = 100_000

Devices = Annotated[int, Meta(ge=1, le=MAX_DEVICES)]
Seconds = Annotated[float, Meta(ge=0, le=10**7)]


class JobData(DataSettings, frozen=True, kw_only=True):
    """The [data] table. Its files are for `simulate`; they never reach a device."""

    train: str | None = None
    validation: str | None = None
    test: str | None = None

    def settings(self) -> DataSettings:
        return DataSettings(**{key: getattr(self, key) for key in DataSettings.__struct_fields__})


class JobModel(ModelSettings, frozen=True, kw_only=True):
    start_from: str | None = None

    def settings(self) -> ModelSettings:
        return ModelSettings(**{key: getattr(self, key) for key in ModelSettings.__struct_fields__})


class RoundSettings(Struct, frozen=True, kw_only=True):
    min_devices: Devices | None = None
    quorum: Devices | None = None
    deadline_s: Annotated[float, Meta(gt=0, le=10**7)] = 600.0
    sample: Devices | None = None
    buffer: Devices | None = None
    staleness: Annotated[int, Meta(ge=0, le=1000)] | None = None
    release_every: Annotated[int, Meta(ge=1)] = 10
    new_rows: Annotated[int, Meta(ge=1)] | None = None

    @property
    def max_staleness(self) -> int:
        if self.staleness is not None:
            return self.staleness
        return 20 if self.buffer else 2


class ReleaseSettings(Struct, frozen=True, kw_only=True):
    margin: Annotated[float, Meta(ge=0, le=1)] = 0.02
    canaries: Annotated[int, Meta(ge=0, le=1000)] = 3


class SimulateSettings(Struct, frozen=True, kw_only=True):
    devices: Annotated[int, Meta(ge=1, le=2000)] | None = None
    partition: str = "iid"
    workers: Annotated[int, Meta(ge=1, le=256)] | None = None
    training_s: tuple[Seconds, ...] = ()
    faults: Faults = Faults()
    bad: ByzantineDevices = ByzantineDevices()


class Job(Struct, frozen=True, kw_only=True):
    method: str = "federated"
    rounds: Annotated[int, Meta(ge=1, le=10**9)] = 30
    seed: Annotated[int, Meta(ge=0, lt=2**32)] = 0
    data: JobData = JobData()
    model: JobModel = JobModel()
    train: TrainSettings = TrainSettings()
    exchange: ExchangeSettings = ExchangeSettings()
    aggregate: AggregateSettings = AggregateSettings()
    round: RoundSettings = RoundSettings()
    privacy: PrivacySettings = PrivacySettings()
    one_shot: OneShotSettings = OneShotSettings()
    pooled: PooledSettings = PooledSettings()
    split: SplitSettings = SplitSettings()
    release: ReleaseSettings = ReleaseSettings()
    simulate: SimulateSettings = SimulateSettings()

    @property
    def uploads_once(self) -> bool:
        return self.method == ONE_SHOT

    @property
    def pools_experts(self) -> bool:
        return self.method == POOLED_EXPERTS

    @property
    def splits_model(self) -> bool:
        return self.method == SPLIT

    @property
    def takes_budgets(self) -> bool:
        """Whether exchange.kb_up and exchange.kb_down can apply. The baselines ignore them."""
        others = self.uploads_once or self.pools_experts or self.splits_model
        return self.exchange.codec in ("kmeans", "auto") and not (others or self.privacy.secure_sum)

    def ends_with(self, round_number: int) -> bool:
        """With round.new_rows a job runs for good."""
        return round_number >= self.rounds and self.round.new_rows is None

    def progress(self, done: int) -> float:
        """The share of the rounds that are done, which sets the learning rate."""
        return min(done, self.rounds - 1) / self.rounds

    def for_devices(self) -> "Job":
        """Without the operator's paths. A device finds data and model settings in the package."""
        return structs.replace(self, data=JobData(), model=JobModel(), simulate=SimulateSettings())
