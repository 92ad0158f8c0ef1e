from typing import Any

import torch

from .._shared.inputs import normal_tensors


def make_inputs(params: dict[str, Any], device: str, seed: int, dtype: torch.dtype) -> dict[str, Any]:
    draw, n, scale = normal_tensors(device, seed, dtype), params["n"], params.get("scale", 1.0)
    return {"x": draw(n, scale=scale), "y": draw(n), "grad_output": draw(n, grad=False)}


def reference(x: torch.Tensor, y: torch.Tensor, **_: object) -> torch.Tensor:
    return torch.nn.functional.silu(x + y)


def estimate(params: dict[str, Any], pass_type: str) -> dict[str, int]:
    """An element takes the sum, three operations for the sigmoid and a product; its gradient five more."""
    return {"flops": params["n"] * (5 if pass_type == "forward" else 10)}
