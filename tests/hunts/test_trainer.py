"""Each check of the hunt fails on a fault, planted or transformers' own, and passes without."""

import pytest

pytestmark = [pytest.mark.releases, pytest.mark.xdist_group("trainer hunt")]

SECONDS = 120
PLANT = """
import inspect, sys, textwrap
import transformers

def fix():
    owner, name = transformers.Trainer, {name!r}
    function = getattr(owner, name)
    source, made = textwrap.dedent(inspect.getsource(function)), {{}}
    assert {old!r} in source
    exec(source.replace({old!r}, {new!r}), vars(sys.modules[function.__module__]), made)
    setattr(owner, name, made[name])
"""
WEIGHTS = "the weights differ from one process's"
LOGGING = "_maybe_log_save_evaluate"
UNEQUAL = {"unequal_lengths": True, "gradient_accumulation_steps": 2, "batches": 3}
EVALUATING = {"evaluation": "evaluate", "eval_loss": True}


@pytest.fixture(scope="module")
def runner(runner_of):
    return runner_of("trainer", "5.27.1")


@pytest.mark.parametrize(
    "options",
    [
        {**UNEQUAL, "ranks": 3, "leftover": 1, "max_grad_norm": 0.2, "resume": 3},
        {
            **UNEQUAL,
            "model": "LlamaForCausalLM",
            "labels": "all",
            "optim": "adamw_torch",
            "weight_decay": 0.1,
        },
        {**UNEQUAL, "loss": "compute_loss_func", "average_tokens_across_devices": False, "dataset": "stream"},
        {"lr_scheduler_type": "cosine", "warmup_steps": 2, "resume": 1, "dropout": True},
        {"evaluation": "predict", "eval_leftover": 1, "unequal_lengths": True, "batch_eval_metrics": True},
        {"model": "MixtralForCausalLM", "evaluation": "predict", "eval_leftover": 1},
        {"evaluation": "evaluate", "train_sampling_strategy": "group_by_length", "unequal_lengths": True},
        {**EVALUATING, "forward": "counts", "unequal_lengths": True, "eval_do_concat_batches": False},
    ],
)
def test_sound_examples_pass(runner, options):
    outcome = runner.run(options, SECONDS)
    assert outcome.kind == "passed", outcome.evidence


@pytest.mark.parametrize(
    ("cause", "options", "method", "old", "new"),
    [
        (WEIGHTS, UNEQUAL, "training_step", "self.current_gradient", "self.args.gradient"),
        (
            WEIGHTS,
            {**UNEQUAL, "forward": "counts"},
            "__init__",
            'hasattr(unwrapped_model, "accepts_loss_kwargs"):',
            "True:\n        self.model_accepts_loss_kwargs = False\n    elif False:",
        ),
        ("the steps are wrong", {}, "set_initial_training_values", "math.ceil(args.num_train_epochs)", "1"),
        (
            "a step has the wrong number of batches",
            UNEQUAL,
            "get_batch_samples",
            "range(num_batches)",
            "range(1)",
        ),
        ("an epoch has the wrong rows", {}, "_get_train_sampler", "RandomSampler(train_dataset)", "[0] * 8"),
        (
            "num_input_tokens_seen is wrong",
            {"include_num_input_tokens_seen": True},
            "_track_num_input_tokens",
            "self.accelerator.gather(input_tokens)",
            "input_tokens",
        ),
        ("the logged loss is wrong", {}, LOGGING, ".mean().item()", ".sum().item()"),
        ("the logged norm is wrong", {}, LOGGING, "grad_norm.item()", "grad_norm.item() ** 2"),
        ("the logged learning rate is wrong", {}, LOGGING, '"] = learning_rate', '"] = 2 * learning_rate'),
        (
            "a resumed run has other weights",
            {"resume": 1, "dropout": True},
            "_run_epoch",
            "if rng_to_sync:",
            "if False:",
        ),
        (
            "a resumed run has another num_input_tokens_seen",
            {"resume": 1, "include_num_input_tokens_seen": True},
            "_init_training_state",
            "self._load_callback_state()",
            "self.state.num_input_tokens_seen = 0",
        ),
        (
            "a resumed run logs other losses",
            {"resume": 1},
            "_inner_training_loop",
            "_globalstep_last_logged = self.state.global_step",
            "_globalstep_last_logged = 0",
        ),
        (
            "evaluation has the wrong number of rows",
            {"evaluation": "predict", "eval_leftover": 1},
            "evaluation_loop",
            "self.gather_function(",
            "self.accelerator.gather(",
        ),
        (
            "evaluation has the wrong labels",
            EVALUATING,
            "evaluation_loop",
            "add(labels)",
            "add(labels.flip(0))",
        ),
        (
            "compute_result is wrong",
            {**EVALUATING, "batch_eval_metrics": True},
            "evaluation_loop",
            "compute_result=is_last_step",
            "compute_result=False",
        ),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
def test_a_planted_fault_is_found(runner, planted, cause, options, method, old, new):
    outcome = runner.run(options, SECONDS, planted(PLANT.format(name=method, old=old, new=new)))
    assert (outcome.kind, outcome.cause) == ("silent", cause), outcome.evidence


@pytest.mark.parametrize(
    ("cause", "options"),
    [
        (WEIGHTS, {"model": "MixtralForCausalLM"}),
        ("training_loss is wrong", {"logging_steps": 2, "max_steps": 3}),
        ("a resumed run has other rows", {"train_sampling_strategy": "batch_rebalance", "resume": 3}),
        ("eval_loss is wrong", {**EVALUATING, "eval_leftover": 1}),
        (
            "evaluation has the wrong predictions",
            {"evaluation": "predict", "train_sampling_strategy": "group_by_length"},
        ),
    ],
)
def test_a_fault_of_the_release_is_found(runner, cause, options):
    outcome = runner.run(options, SECONDS)
    assert (outcome.kind, outcome.cause) == ("silent", cause), outcome.evidence
