"""The transformers fix, on more than its case asks of it."""

import pytest
from tools.releases import interpreter_for

from distrepro.cases.reading import read_case
from distrepro.cases.runner import CaseRunner
from distrepro.ranks.options import RankOptions

CHECKS = '''\
"""Under the fix, only predict's loader stops grouping rows by length."""
import torch

import distrepro_fixes
from distrepro.cases import Case
from distrepro_repros.transformers.transformers_predict_order import FirstToken, trainer_for

CASE = Case(
    id="transformers-checks", package="transformers", title="Checks", kind="silent", when="Always.",
    harm="None.", symptom="AssertionError", requires=["accelerate"],
)
ROWS = [{"input_ids": [index] * (index + 1)} for index in range(13)]  # the last batch is padded
IN_ORDER = list(range(13))

def control():
    assert "transformers-predict-order" in distrepro_fixes.available()

def trigger(shared_tmp_path, rank_device):
    trainer = trainer_for(FirstToken(1, 1), shared_tmp_path, rank_device, groups_by_length=True)
    trainer.train_dataset = trainer.eval_dataset = ROWS

    def other_orders():
        torch.manual_seed(0)
        loaders = trainer.get_train_dataloader(), trainer.get_eval_dataloader()
        return [[batch["input_ids"][0, 0].item() for batch in loader] for loader in loaders]

    before, settings = other_orders(), trainer.args.to_dict()
    with distrepro_fixes.apply("transformers-predict-order"):
        assert trainer.predict(ROWS).predictions.tolist() == IN_ORDER, "predict's order"
        assert other_orders() == before, "the order of training or evaluation"
        try:
            trainer.get_test_dataloader()
        except TypeError:
            assert trainer.args.to_dict() == settings, "the settings after an error"
        else:
            raise AssertionError("the error was swallowed")
    assert trainer.predict(ROWS).predictions.tolist() != IN_ORDER, "the order once the fix is undone"
'''


@pytest.mark.releases
def test_only_predict_stops_grouping_by_length(tmp_path):
    (tmp_path / "case.py").write_text(CHECKS)
    interpreter = interpreter_for("transformers", "5.27.1", ["accelerate"])
    with CaseRunner(RankOptions(2, "gloo"), print) as runner:
        result = runner.run(read_case(tmp_path / "case.py"), interpreter)
    assert (result.version, result.verdict) == ("5.27.1", "not-affected"), result.evidence or result.detail
