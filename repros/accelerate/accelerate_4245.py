"""`copy_tensor_to_devices` sends a tensor that one rank holds to all, as pipeline inference does with its
output. The receivers learn its shape from a buffer that is never cleared, and pass it to `torch.zeros` as a
tensor, which fails for more than one dimension.
"""

import accelerate
import torch

from distrepro.cases import Case
from distrepro_repros._accelerate import start_accelerator

CASE = Case(
    id="accelerate-4245",
    package="accelerate",
    title="copy_tensor_to_devices fails on the ranks that receive",
    link="https://github.com/huggingface/accelerate/pull/4245",
    kind="crash",
    when="Only one rank passes a tensor, of two or more dimensions, to copy_tensor_to_devices.",
    harm="The other ranks raise, so the tensor never reaches them.",
    # The KeyError comes where leftovers in the buffer are read as the dtype.
    symptom=r"(TypeError: zeros\(\).*\bTensor\b.*|KeyError: -?\d+)\s+in copy_tensor_to_devices\b",
    component=["accelerate.utils:copy_tensor_to_devices"],
    settings={},
    features=["accelerate", "pipeline"],
    signs=["copy_tensor_to_devices", "prepare_pippy"],
    at_fault="accelerate.utils.operations:gather_tensor_shape",
)


def check_copies(device: torch.device, from_receivers: torch.Tensor | None) -> None:
    accelerator = start_accelerator(device)
    source = torch.arange(6.0, device=device).reshape(2, 3)
    copy = accelerate.utils.copy_tensor_to_devices(source if accelerator.is_last_process else from_receivers)
    assert torch.equal(copy, source), f"received {copy.tolist()}, expected {source.tolist()}"


def control(rank_device: torch.device) -> None:
    # The receivers bring their own zeros, so they need not learn the shape.
    check_copies(rank_device, torch.zeros(2, 3, device=rank_device))


def trigger(rank_device: torch.device) -> None:
    check_copies(rank_device, None)
