"""out = x + y"""

import torch

from .._shared.elementwise import ADD


def run(x: torch.Tensor, y: torch.Tensor, **_: object) -> torch.Tensor:
    return ADD(x, y)
