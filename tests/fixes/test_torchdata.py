"""The torchdata fix on a real release, on more than its case asks of it."""

import pytest
from tools.releases import interpreter_for

from distrepro.cases.reading import read_case
from distrepro.cases.runner import CaseRunner
from distrepro.ranks.options import RankOptions

pytestmark = pytest.mark.releases

CHECKS = """\
"The trigger passes if the fix is sound."
from itertools import islice, product

from torch.utils.data import DistributedSampler
from torchdata.nodes import Loader, SamplerWrapper
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

import distrepro_fixes
from distrepro.cases import Case

CASE = Case(id="check-1", package="torchdata", title="-", kind="silent", when="-", harm="-",
            symptom="differs")

class Rewinding(StatefulDistributedSampler):
    "Saves its own epoch, and goes back to the start when it is given one."

    def set_epoch(self, epoch):
        self.epoch, self.next_yielded = epoch, None

    def state_dict(self):
        return {**super().state_dict(), "epoch": self.epoch}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.epoch = state["epoch"]

def resumes(sampler_type, epoch, done):
    first, second = (Loader(SamplerWrapper(sampler_type(range(24)), initial_epoch=5)) for _ in range(2))
    for _ in range(epoch):
        list(first)
    running = iter(first)
    list(islice(running, done))
    second.load_state_dict(first.state_dict())
    return [list(second), list(second)] == [list(running), list(first)]

def control():
    assert not resumes(StatefulDistributedSampler, 1, 4)

def trigger():
    with distrepro_fixes.apply("torchdata-1513"):
        samplers = StatefulDistributedSampler, Rewinding, DistributedSampler
        for example in product(samplers, (0, 1, 3), (1, 4, 11)):
            assert resumes(*example), f"the resumed run differs for {example}"
"""


def test_a_loader_resumes_any_epoch_and_the_next_with_any_sampler(tmp_path):
    (tmp_path / "check_1.py").write_text(CHECKS)
    with CaseRunner(RankOptions(2, "gloo"), print) as runner:
        result = runner.run(read_case(tmp_path / "check_1.py"), interpreter_for("torchdata", "0.11.0"))
    assert (result.version, result.verdict) == ("0.11.0", "not-affected"), result.evidence or result.detail
