"""The transformers fixes: what they mend beside their triggers, and what they must leave alone."""

import copy

import torch
import transformers

import distrepro_fixes
from distrepro_repros.transformers import transformers_48805
from distrepro_repros.transformers._trainer import (
    Recorder,
    arguments,
    text_rows,
    tiny_model,
    trained_gradient,
)
from distrepro_repros.transformers.transformers_predict_order import FirstToken, trainer_for

CPU = torch.device("cpu")


def one_step(model, rows, folder, **settings):
    run = arguments(folder, CPU, max_steps=1, **settings)
    return trained_gradient(transformers.Trainer(copy.deepcopy(model), run, train_dataset=rows))


def check_only_predict_stops_grouping_by_length(folder):
    rows = [{"input_ids": [index] * (index + 1)} for index in range(13)]  # the last batch is padded
    trainer = trainer_for(FirstToken(1, 1), folder, CPU, groups_by_length=True)
    trainer.train_dataset = trainer.eval_dataset = rows

    def other_orders():
        torch.manual_seed(0)
        loaders = trainer.get_train_dataloader(), trainer.get_eval_dataloader()
        return [[batch["input_ids"][0, 0].item() for batch in loader] for loader in loaders]

    before, settings = other_orders(), trainer.args.to_dict()
    with distrepro_fixes.apply("transformers-predict-order"):
        assert trainer.predict(rows).predictions.tolist() == list(range(13)), "predict's order"
        assert other_orders() == before, "the order of training or evaluation"
        try:
            trainer.get_test_dataloader()
        except TypeError:
            assert trainer.args.to_dict() == settings, "the settings after an error"
        else:
            raise AssertionError("the error was swallowed")
    assert trainer.predict(rows).predictions.tolist() != list(range(13)), "the order once the fix is undone"


def check_a_language_model_trains_as_without_the_fixes(folder):
    model, rows = tiny_model("LlamaForCausalLM"), text_rows(4)
    settings = {"gradient_accumulation_steps": 2, "average_tokens_across_devices": True}
    plain = one_step(model, rows, folder, **settings)
    with distrepro_fixes.apply_all():
        assert torch.equal(one_step(model, rows, folder, **settings), plain)


def check_smoothing_weighs_every_token_of_the_step_alike(folder):
    model, rows = tiny_model("LlamaForCausalLM"), text_rows(4)
    for masked, row in enumerate(rows):
        row["labels"][: masked + 1] = -100
    batch = {name: torch.stack([row[name] for row in rows]) for name in rows[0]}
    logits = model(batch["input_ids"]).logits[:, :-1].flatten(0, 1)
    loss = torch.nn.functional.cross_entropy(logits, batch["labels"][:, 1:].flatten(), label_smoothing=0.1)
    expected = torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(model.parameters()))])
    settings = {"gradient_accumulation_steps": 2, "average_tokens_across_devices": True}
    with distrepro_fixes.apply("transformers-46731"):
        got = one_step(model, rows, folder, label_smoothing_factor=0.1, **settings)
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-3)


def check_a_classifier_with_a_loss_of_its_own_keeps_the_count(folder):
    class OwnLossForSequenceClassification(transformers.LlamaForSequenceClassification):
        def forward(self, input_ids, labels=None, **kwargs):
            raise NotImplementedError

    stock = tiny_model("LlamaForSequenceClassification")
    with distrepro_fixes.apply("transformers-47688"):
        models = stock, OwnLossForSequenceClassification(stock.config), tiny_model("LlamaForCausalLM")
        found = [
            transformers.Trainer(each, arguments(folder, CPU)).model_accepts_loss_kwargs for each in models
        ]
    assert found == [False, True, True], found


def check_every_epoch_of_a_run_has_full_and_short_steps_of_one_size(folder):
    model, rows = Recorder(), [{"x": 1.0}] * 16  # steps of three, three and two batches on each rank
    run = arguments(folder, CPU, max_steps=6, gradient_accumulation_steps=3)
    with distrepro_fixes.apply("transformers-39659"):
        transformers.Trainer(model, run, train_dataset=rows).train()
    assert round(model.weight.item(), 4) == 1 - 6, model.weights_seen
    assert run.gradient_accumulation_steps == 3


def check_a_checkpoint_from_before_the_fixes_resumes_with_them(folder):
    def run(seed, checkpoint=None, **settings):
        model = transformers_48805.build("Llava", seed)
        steps = {"max_steps": 7, "learning_rate": 0.1, "ddp_find_unused_parameters": True}
        trainer = transformers.Trainer(
            model, arguments(folder, CPU, **steps, **settings), train_dataset=text_rows(8)
        )
        trainer.train(resume_from_checkpoint=checkpoint)
        torch.distributed.barrier()
        return model.state_dict()

    unbroken = run(seed=0, save_strategy="steps", save_steps=5)  # inside the second epoch
    with distrepro_fixes.apply_all():
        torch.testing.assert_close(run(seed=1, checkpoint=str(folder / "checkpoint-5")), unbroken)
