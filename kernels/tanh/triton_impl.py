"""y = tanh(x);  dx = dy * (1 - y^2)"""

import torch

from .._shared.elementwise import TANH


def run(x: torch.Tensor, **_: object) -> torch.Tensor:
    return TANH(x)
