"""FedYogi (Reddi et al., 2021, "Adaptive Federated Optimization")."""

import numpy as np

from edgefl.aggregation.fedadam import FedAdam
from edgefl.aggregation.server_optimizer import Floats


class FedYogi(FedAdam):
    """FedAdam whose second moment moves by no more than the change's own square."""

    def drift(self, variance: Floats, square: Floats) -> Floats:
        return square * np.sign(square - variance)
