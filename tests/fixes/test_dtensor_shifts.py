"""The fix for DTensor's shifts, on more than its case asks of it."""

import sys

import pytest

from distrepro.cases.reading import read_case
from distrepro.cases.runner import CaseRunner
from distrepro.ranks.interpreter import Interpreter
from distrepro.ranks.options import RankOptions

CHECKS = """\
"The shifts are those of a plain tensor: signed, promoted, broadcast, reflected and in place."
import torch
import torch._dynamo
from torch.distributed.tensor import DTensor, Replicate, Shard

import distrepro_fixes
from distrepro.cases import Case
from distrepro_repros.torch._dtensor import placed

CASE = Case(id="shift-checks", package="torch", title="-", kind="silent", when="-", harm="-", symptom="Error")
WHOLE = torch.tensor([[-8, 5], [127, 64], [3, -1]], dtype=torch.int8)
BY = torch.tensor([1, 2])

class Reflecting:
    def __rlshift__(self, other):
        return "its turn"

def control():
    assert WHOLE << Reflecting() == "its turn"

def trigger():
    unpatched = DTensor.__lshift__, DTensor.__rshift__
    with distrepro_fixes.apply("torch-dtensor-shift-returns-input"):
        for placement in (Shard(0), Shard(1), Replicate()):
            bits = placed(WHOLE, placement)
            for plain_by, placed_by in [(1, 1), (BY, placed(BY, Replicate()))]:
                torch.testing.assert_close((bits << placed_by).full_tensor(), WHOLE << plain_by)
                torch.testing.assert_close((bits >> placed_by).full_tensor(), WHOLE >> plain_by)
            assert torch.equal(bits.full_tensor(), WHOLE)
            assert bits << Reflecting() == "its turn"

            before = bits
            bits <<= 1
            assert bits is before
            assert torch.equal(bits.full_tensor(), WHOLE << 1)
    assert (DTensor.__lshift__, DTensor.__rshift__) == unpatched
"""


@pytest.mark.usefixtures("real_ranks")
def test_the_shifts_are_those_of_a_plain_tensor(tmp_path):
    (tmp_path / "case.py").write_text(CHECKS)
    with CaseRunner(RankOptions(2, "gloo"), print) as runner:
        result = runner.run(read_case(tmp_path / "case.py"), Interpreter(sys.executable, ()))
    assert result.verdict == "not-affected", result.evidence or result.detail
