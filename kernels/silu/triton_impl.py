"""y = x * s, where s = sigmoid(x);  dx = dy * s * (1 + x * (1 - s))"""

import torch

from .._shared.elementwise import SILU


def run(x: torch.Tensor, **_: object) -> torch.Tensor:
    return SILU(x)
