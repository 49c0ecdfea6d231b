"""To save only a PEFT adapter, accelerate asks peft for its state and ignores the wish for a full one. Under
FSDP2 that state is the rank's own shards, and only the first rank writes its file.
"""

from pathlib import Path

import accelerate
import peft
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from distrepro.cases import Case, NotOffered

CASE = Case(
    id="accelerate-4206",
    package="accelerate",
    title="Under FSDP2, a full checkpoint of a PEFT adapter holds only the first rank's shard",
    link="https://github.com/huggingface/accelerate/pull/4206",
    kind="silent",
    when="A PEFT model under FSDP2 with FULL_STATE_DICT is saved with adapter_only, as Trainer does.",
    harm="A resumed run has lost the other ranks' parts of the adapter.",
    symptom=r"only the first rank's shard came back",
    requires=["peft"],
    component=["accelerate.utils.fsdp_utils:fsdp2_prepare_model"],
    timeout=10,
    settings={},
    features=["fsdp2", "frozen-weights", "resume"],
    signs=["LoraConfig", "get_peft_model"],
    at_fault="accelerate.utils.fsdp_utils:_get_model_state_dict",
)


class Sharding(accelerate.Accelerator):
    is_fsdp2 = True  # accelerate turns FSDP on only where there is a GPU


def check(folder: Path, device: torch.device, adapter_only: bool) -> None:
    size = torch.distributed.get_world_size()
    accelerator = Sharding(cpu=device.type == "cpu")
    plugin = accelerate.FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type="FULL_STATE_DICT")
    layers = torch.nn.Sequential(torch.nn.Linear(12, 12, device=device))
    model = peft.get_peft_model(layers, peft.LoraConfig(r=12, target_modules=["0"]))
    fully_shard(model, mesh=init_device_mesh(device.type, (size,)))
    adapter = [weight.detach() for weight in model.parameters() if weight.requires_grad]
    for value, call in ((1, accelerate.utils.save_fsdp_model), (0, accelerate.utils.load_fsdp_model)):
        for weight in adapter:
            weight.fill_(value)
        call(plugin, accelerator, model, str(folder), adapter_only=adapter_only)
    share = torch.cat([weight.full_tensor() for weight in adapter]).mean().item()
    assert abs(share - 1 / size) > 1e-6, "only the first rank's shard came back"
    assert share == 1, f"{share:.0%} of the adapter came back"


def control(shared_tmp_path: Path, rank_device: torch.device) -> None:
    try:
        accelerate.FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type="FULL_STATE_DICT")
    except ValueError as error:
        raise NotOffered("this release's FSDP2 has no full checkpoints") from error
    check(shared_tmp_path, rank_device, adapter_only=False)


def trigger(shared_tmp_path: Path, rank_device: torch.device) -> None:
    check(shared_tmp_path, rank_device, adapter_only=True)
