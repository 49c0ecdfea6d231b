"""The closed list of words that say who can meet a bug, and the words of a project that are signs of each."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Feature:
    meaning: str
    signs: str  # whole words of source or of a configuration
    # A bug needs one of its ways of training, and all of its other features.
    is_way: bool = False


def _way(meaning: str, signs: str) -> Feature:
    return Feature(meaning, signs, is_way=True)


FEATURES = {
    "ddp": _way("DistributedDataParallel", "DistributedDataParallel DDPStrategy ddp MULTI_GPU"),
    "fsdp2": _way("FSDP2 and HSDP: `fully_shard`", "fully_shard fsdp2 fsdp_version ModelParallelStrategy"),
    "tensor-parallel": _way(
        "Tensor and sequence parallelism",
        "parallelize_module ColwiseParallel RowwiseParallel tp_plan tp_size tensor_parallel_size",
    ),
    "pipeline": _way("Pipeline parallelism", "pipelining PipelineStage PipelineModule"),
    "dtensor": _way("Your own operations on DTensors", "DTensor distribute_tensor"),
    "zero0": _way("DeepSpeed without ZeRO", "zero0 zero_optimization"),
    "zero1": _way("DeepSpeed with ZeRO stage 1", "zero1 zero_optimization"),
    "zero2": _way("DeepSpeed with ZeRO stage 2", "zero2 zero_optimization"),
    "zero3": _way("DeepSpeed with ZeRO stage 3", "zero3 zero_optimization GatheredParameters"),
    "trainer": _way(
        "transformers' `Trainer`, and those built on it",
        "TrainingArguments Seq2SeqTrainingArguments per_device_train_batch_size "
        "SFTTrainer DPOTrainer GRPOTrainer",
    ),
    "accelerate": _way("Your own loop, with an `Accelerator`", "Accelerator"),
    "lightning": _way("Lightning's `Trainer`", "LightningModule"),
    "jax": _way("JAX", "jax"),
    "accumulation": Feature(
        "Gradient accumulation",
        "gradient_accumulation_steps accumulate_grad_batches no_sync set_requires_gradient_sync "
        "set_gradient_accumulation_boundary accumulate",
    ),
    "offload": Feature("An optimizer on the CPU or on NVMe", "offload_optimizer offload_optimizer_device"),
    "mixed-precision": Feature("fp16 or bf16", "bf16 fp16 bfloat16 float16 MixedPrecisionPolicy"),
    "resume": Feature(
        "Saving a checkpoint, and going on from it",
        "resume_from_checkpoint load_checkpoint load_state load_state_dict set_state skip_first_batches "
        "get_state_dict get_optimizer_state_dict async_save",
    ),
    "weight-export": Feature(
        "Weights out of a ZeRO checkpoint", "zero_to_fp32 get_fp32_state_dict_from_zero_checkpoint"
    ),
    "stateful-loader": Feature(
        "A loader that saves its place", "use_stateful_dataloader StatefulDataLoader SamplerWrapper grain"
    ),
    "streaming": Feature("Data as a stream", "IterableDataset streaming to_iterable_dataset webdataset"),
    "custom-sampler": Feature("A sampler of your own", "Sampler BatchSampler SubsetRandomSampler"),
    "metrics": Feature(
        "Evaluation, prediction and logged numbers",
        "evaluate predict eval_dataset gather_for_metrics validation_step torchmetrics ignite logging_steps",
    ),
    "frozen-weights": Feature("Frozen parameters, as with LoRA", "requires_grad_ LoraConfig get_peft_model"),
    "moe": Feature("A mixture of experts", "moe mixtral output_router_logits router_aux_loss_coef"),
    "collectives": Feature("Your own calls between ranks", "broadcast barrier isend irecv psum in_order"),
    # No word tells of these, so their bugs rank below those that have signs.
    "unusual-model": Feature("Parameters that are empty, or that only some batches use", ""),
    "unusual-calls": Feature("A rare order of calls, or a rare operation", ""),
}
