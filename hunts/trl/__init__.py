"""trl's trainers on several ranks, against the same trainer on the same global batches in one process.

The first rank leaves the group after the run, and trains again alone. The updates of both runs must agree,
and so must the numbers that they log.
"""

import importlib.util
import math
import os
import re
import warnings
from dataclasses import dataclass
from typing import Any

import accelerate
import datasets
import peft
import torch
import transformers
import trl

from distrepro.cases import NotOffered
from distrepro.hunting.example import Complaint, Example, Hunt, Option
from distrepro.invariants.exchange import gather
from distrepro_hunts.common.releases import call_if_offered, offered
from distrepro_hunts.trl import tasks

# None leaves a setting at the release's default. Losses that trl documents as depending on the rank's own
# batch, which are bnpo and aot, are left out.
OPTIONS = {
    "trainer": Option("SFT", "DPO", "GRPO", "RLOO", main=True),
    "ranks": Option(2, 3, chance=0.15),
    "batch_size": Option(2, 1, 3),
    "accumulation": Option(1, 2, chance=0.4),
    "in_one_batch": Option(False, True, chance=0.5),  # the one process then does not accumulate
    "unequal_lengths": Option(False, True, chance=0.8),
    "lora": Option(False, True, chance=0.2),
    "gradient_checkpointing": Option(False, True, chance=0.15),
    "evaluates": Option(False, True),
    "eval_leftover": Option(0, 1, chance=0.4),
    # SFT
    "sft_loss": Option(None, "dft"),
    "has_prompts": Option(False, True, chance=0.5),
    "max_length": Option(None, 5),  # more than a prompt, or trl would drop rows and leave a short last batch
    "packing": Option(None, "bfd", "wrapped"),
    "padding_free": Option(None, True, chance=0.15),
    # DPO
    "dpo_loss": Option(
        None,
        *("hinge", "ipo", "nca_pair", "robust", "bco_pair", "sppo_hard", "apo_zero", "apo_down", "discopop"),
        *("sigmoid_norm", "sft", "sigmoid+sft"),
        chance=0.7,
    ),
    "label_smoothing": Option(None, 0.1, chance=0.15),
    "ld_alpha": Option(None, 0.5),
    "f_divergence_type": Option(None, "js_divergence", "alpha_divergence", chance=0.15),
    "use_weighting": Option(None, True, chance=0.15),
    "precompute_ref_log_probs": Option(None, True),
    "sync_ref_model": Option(False, True, chance=0.15),
    # GRPO and RLOO
    "num_generations": Option(2, 3, 4),
    "beta": Option(0.0, 0.1),
    "num_iterations": Option(None, 2),
    "temperature": Option(None, 0.7, chance=0.15),
    "mask_truncated_completions": Option(None, True),
    "second_reward": Option(None, "always", "for some"),
    "reward_logs": Option(None, "always", "by outcome"),  # through `log_metric`
    "normalize_advantages": Option(None, True),
    "grpo_loss": Option(None, "grpo", "dr_grpo", "cispo", "sapo", "luspo", "vespo", chance=0.5),
    "scale_rewards": Option(None, "batch", "none"),
    "importance_sampling_level": Option(None, "sequence"),
    "top_entropy_quantile": Option(None, 0.5, chance=0.15),
    "entropy_coef": Option(None, 0.1, chance=0.15),
    "multi_objective_aggregation": Option(None, "normalize_then_sum", chance=0.15),
}

REFUSALS = r"ValueError: .*(divisible by|Unknown loss type|(not|only) supported|requires|must be)"
PRELOAD = ["trl.trainer.sft_trainer", "trl.trainer.rloo_trainer"]

STEPS = 2
_TOLERANCE = 2e-3
_OF_THE_MACHINE = re.compile("time|per_second|flos|epoch")
# A mean of each micro-batch's figure. It depends on how a step's rows are dealt to its micro-batches.
_BY_MICRO_BATCH = re.compile("kl|entropy|clip_ratio|accuracy|logits/|policy_loss")


@dataclass
class Run:
    update: torch.Tensor
    logs: list[dict[str, Any]]


def run(example: Example) -> None:
    warnings.simplefilter("ignore")
    datasets.disable_progress_bars()
    folder, ranks, accumulation = example.folder, example.world_size, example["accumulation"]
    if example.rank == 0:
        tasks.new_model().save_pretrained(folder / "model")  # trl loads its reference model from there
    torch.distributed.barrier()
    got = _train(example, ranks, example["batch_size"], accumulation)
    updates = gather(got.update)
    if example.rank:
        return
    assert all(torch.equal(each, got.update) for each in updates.values()), Complaint("the ranks drift apart")
    _leave_the_group()
    joined = accumulation if accumulation > 1 and example["in_one_batch"] else 1
    expected = _train(example, 1, example["batch_size"] * ranks * joined, accumulation // joined)
    error, size = (got.update - expected.update).norm(), expected.update.norm()
    assert error <= _TOLERANCE * size + 1e-6, Complaint(
        "the update is wrong",
        f"it is {error / size:.1%} off, and has {got.update.norm() / size:.3f} of the norm",
    )
    is_dealt_alike = accumulation == 1 or (joined == 1 and example["trainer"] not in tasks.ONLINE)
    _check_logs(got.logs, expected.logs, is_dealt_alike)


def _train(example: Example, ranks: int, batch_size: int, accumulation: int) -> Run:
    name, step_rows = example["trainer"], ranks * batch_size * accumulation
    model = transformers.LlamaForCausalLM.from_pretrained(str(example.folder / "model"))
    parts = {"train_dataset": tasks.dataset(example, 4 * STEPS * step_rows, seed=0)}
    own = tasks.settings(example)
    eval_size = example["batch_size"] * example.world_size * own.get("num_generations", 1)
    if example["evaluates"]:
        prompts = 2 * example["batch_size"] * example.world_size + example["eval_leftover"]
        parts["eval_dataset"] = tasks.dataset(example, prompts, seed=1)
        own["eval_packing"] = False if own.get("packing") else None
    if example["lora"]:
        parts["peft_config"] = peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
    if name in tasks.ONLINE:
        model.generate = tasks.scripted_generation(example, example.rank)
        parts["reward_funcs"] = tasks.rewards(example)
    arguments = call_if_offered(
        offered(trl, f"{name}Config"),
        str(example.folder / f"on {ranks}"),
        use_cpu=True,
        ddp_backend="gloo" if ranks > 1 else None,
        bf16=False,
        report_to="none",
        save_strategy="no",
        disable_tqdm=True,
        dataloader_pin_memory=False,
        logging_steps=1,
        optim="sgd",
        learning_rate=0.1,
        lr_scheduler_type="constant",
        max_grad_norm=0.0,
        max_steps=STEPS,
        per_device_train_batch_size=batch_size,
        per_device_eval_batch_size=eval_size // ranks,
        gradient_accumulation_steps=accumulation,
        gradient_checkpointing=example["gradient_checkpointing"],
        **own,
    )
    if own.get("padding_free") and not own.get("packing"):
        arguments.max_length = None  # it could not be enforced
    if arguments.world_size != ranks:
        raise NotOffered(f"this release sees {arguments.world_size} ranks on CPU, not {ranks}")
    torch.manual_seed(0)  # for the adapter
    trainer = getattr(trl, f"{name}Trainer")(
        model, args=arguments, processing_class=tasks.tokenizer(), **parts
    )
    trainer.remove_callback(transformers.PrinterCallback)
    if select := getattr(trainer, "get_high_entropy_mask", None):
        # A prompt's completions begin with the same entropy, and rounding errors would decide such a tie.
        trainer.get_high_entropy_mask = lambda entropies, *rest: select(entropies.round(decimals=3), *rest)
    trained = [weight for weight in trainer.model.parameters() if weight.requires_grad]
    before = torch.nn.utils.parameters_to_vector(trained).detach()
    trainer.train()
    if example["evaluates"]:
        trainer.evaluate()
    return Run(torch.nn.utils.parameters_to_vector(trained).detach() - before, trainer.state.log_history)


def _leave_the_group() -> None:
    torch.distributed.destroy_process_group()
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        os.environ.pop(name, None)
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()


def _check_logs(got: list[dict[str, Any]], expected: list[dict[str, Any]], is_dealt_alike: bool) -> None:
    wrong: dict[str, str] = {}
    for ours, theirs in zip(got, expected, strict=True):
        for name, right in theirs.items():
            is_skipped = not (is_dealt_alike or name.startswith("eval_")) and _BY_MICRO_BATCH.search(name)
            if not (is_skipped or _OF_THE_MACHINE.search(name) or _agree(ours.get(name), right)):
                wrong[name] = wrong.get(name) or f"{name} is {_text(ours.get(name))}, not {_text(right)}"
    assert not wrong, Complaint(
        f"the logged {re.sub(r'_[0-9]', '', min(wrong))} is wrong", "; ".join(wrong.values())
    )


def _agree(got: float | None, right: float | None) -> bool:
    if got is None or right is None or math.isnan(right):
        return str(got) == str(right)
    return math.isclose(got, right, rel_tol=_TOLERANCE, abs_tol=2e-4)  # Trainer rounds a loss to four places


def _text(value: float | None) -> str:
    return "missing" if value is None else f"{value:.5g}"


def warm_up() -> None:
    # The first save of a model compiles a thousand regular expressions.
    if importlib.util.find_spec("transformers.conversion_mapping"):
        importlib.import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("llama")


HUNT = Hunt(
    package="trl",
    requires=["accelerate", "peft", "requests", "transformers"],
    options=OPTIONS,
    run=run,
    refusals=REFUSALS,
    preload=PRELOAD,
    warm_up=warm_up,
)
