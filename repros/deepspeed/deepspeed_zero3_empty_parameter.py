"""ZeRO-3 fetches a module's parameters with one all-gather, and joins each from the pieces that the ranks
sent. A parameter with no elements has no pieces, and `torch.cat` refuses an empty list.
"""

from distrepro.cases import Case
from distrepro_repros._deepspeed import Slope, mean_slope, slope_on, start_engine, weights_of, zero_settings

CASE = Case(
    id="deepspeed-zero3-empty-parameter",
    package="deepspeed",
    title="ZeRO-3 cannot fetch a parameter with no elements",
    link="https://github.com/deepspeedai/DeepSpeed/pull/8375",
    kind="crash",
    when="With ZeRO-3, a module has a parameter with no elements beside others.",
    harm="The first training step raises an error from torch.cat.",
    symptom=r"(Value|Runtime)Error: torch\.cat\(\): expected a non-empty list of Tensors\nin .*\bwait\b",
    settings={"zero_optimization.stage": [3]},
    features=["zero3", "unusual-model"],
    at_fault="deepspeed.runtime.zero.partition_parameters:AllGatherCoalescedHandle.wait",
)


def check_step(rank: int, sizes: list[int]) -> None:
    model = Slope(sizes)
    # Small parameters would otherwise be gathered together after the step, which is racy: see weights_of.
    engine = start_engine(model, zero_optimization=zero_settings(3, stage3_param_persistence_threshold=0))
    engine.backward(engine(slope_on(rank)))
    engine.step()
    weights, expected = weights_of(model), -1.0 * mean_slope()
    assert weights == [expected] * sum(sizes), f"weights {weights}, expected all {expected}"


def control(rank: int) -> None:
    check_step(rank, [4, 12])


def trigger(rank: int) -> None:
    check_step(rank, [4, 0, 12])
