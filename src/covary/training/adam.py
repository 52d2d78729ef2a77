"""Adam (Kingma and Ba 2015)."""

from dataclasses import dataclass

import numpy as np

from covary.compute import Array


@dataclass(frozen=True)
class Adam:
    """Moving averages of the gradient (`first`) and its square (`second`).

    Their decay rates are `momentum` (β₁) and `memory` (β₂). The field names are checkpoint keys.
    """

    momentum: float
    memory: float = 0.99
    first: Array | float = 0.0
    second: Array | float = 0.0
    count: int = 0

    def accumulate_gradient(self, gradient: Array) -> Adam:
        first = self.momentum * self.first + (1 - self.momentum) * gradient
        second = self.memory * self.second + (1 - self.memory) * gradient**2
        return Adam(self.momentum, self.memory, first, second, self.count + 1)

    @property
    def direction(self) -> Array:
        rms = np.sqrt(self.second / (1 - self.memory**self.count)) + 1e-8
        direction: Array = self.first / (1 - self.momentum**self.count) / rms
        return direction
