"""The fixes for DTensor and for torch's collectives and checkpoints, against plain tensors."""

import copy
import itertools

import torch
import torch._dynamo
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.nn import functional

import distrepro_fixes
from distrepro_repros.torch._dtensor import placed
from distrepro_repros.torch._fsdp import Scale, batch, gradient

torch.manual_seed(0)
X, Y = torch.randn(7, 11), torch.rand(7, 11)  # the shards are uneven
CLASSES, WEIGHT = torch.tensor([1, -100, 0, 6, 2, 2, 9]), torch.rand(11)
# An expression, and the plain tensors that it takes. Each is tried in every placement.
EXPRESSIONS = [
    (lambda x: torch.linalg.vector_norm(x, dim=0).sum(), X),
    (lambda x: torch.linalg.vector_norm(x, dim=1).mean(), X),
    (lambda x: (x > 0).any(0).sum(), X),
    (lambda x: (x > 0).any().float(), X),
    (lambda x: ~(x > 9).any(1), X),
    (lambda x: x.cumsum(-1), X),
    (lambda x: x.detach().cumprod(-2) + x.detach().logcumsumexp(-1), X),
    (lambda x: torch.linalg.vector_norm(x.detach().amax(0), torch.inf), X - 1),
    (lambda x: functional.threshold(x.amax(1), 1.0, 5.0), X),
    (lambda x: x.sum(0).view(torch.int32), X.round()),
    (lambda x, index: x.gather(1, index), X, torch.tensor([[2, 0], [6, 1], [3, 3]])),
    (lambda x, index: x.gather(-2, index), X, torch.tensor([[2, 0, 4]])),
    (lambda x, tokens: functional.embedding(tokens, x).permute(1, 0, 2), X, torch.tensor([[0, 4], [3, 1]])),
    (lambda x, y: functional.mse_loss(x, y) + functional.huber_loss(x, y, delta=0.5), X, Y),
    (lambda x, y: torch.nn.SmoothL1Loss()(x, y) + functional.binary_cross_entropy(x.sigmoid(), y), X, Y),
    (lambda x, y: functional.mse_loss(x, y, reduction="sum"), X, Y),
    (lambda x, target: functional.cross_entropy(x, target), X, CLASSES),
    (lambda x, target, weight: functional.nll_loss(x, target, weight), X, CLASSES, WEIGHT),
    (lambda x: functional.adaptive_avg_pool2d(x, (2, 2)), X[None].repeat(2, 1, 1)),
]


def outcome(expression, tensors):
    """Its value, and the gradient of its first argument where it has one."""
    first = tensors[0].detach().requires_grad_()
    value = expression(first, *tensors[1:])
    found = [value, *(torch.autograd.grad(value.sum(), first) if value.requires_grad else ())]
    return [each.full_tensor() if isinstance(each, DTensor) else each for each in found]


def check_every_placement_gives_the_plain_values_and_gradients(folder):
    with distrepro_fixes.apply_all():
        for number, (expression, *wholes) in enumerate(EXPRESSIONS):
            choices = [[Replicate(), *map(Shard, range(min(whole.ndim, 2)))] for whole in wholes]
            for placements in itertools.product(*choices):
                got = outcome(expression, list(map(placed, wholes, placements)))
                where = f"expression {number} on {placements}"
                torch.testing.assert_close(got, outcome(expression, wholes), msg=f"{where} gave {got}")


def check_a_mesh_of_two_dimensions_keeps_what_may_stay_sharded(folder):
    mesh = init_device_mesh("cpu", (2, 2))
    with distrepro_fixes.apply_all():
        sums = distribute_tensor(X, mesh, [Shard(0), Shard(1)]).cumsum(-1)
    assert sums.placements[0] == Shard(0), sums.placements
    torch.testing.assert_close(sums.full_tensor(), X.cumsum(-1))


def check_index_add_changes_the_tensor_itself_and_not_its_placement(folder):
    index, added = torch.tensor([0, 4, 4]), X[:3]
    with distrepro_fixes.apply("torch-dtensor-index-add-lost"):
        for placement, dim in itertools.product((Shard(0), Replicate()), (0, -2)):
            totals = placed(X, placement)
            assert (
                totals.index_add_(dim, placed(index, Replicate()), placed(added, Replicate()), alpha=2)
                is totals
            )
            assert totals.placements == (placement,)
            torch.testing.assert_close(totals.full_tensor(), X.index_add(0, index, added, alpha=2))


def check_the_shifts_are_signed_promoted_broadcast_reflected_and_in_place(folder):
    class Reflecting:
        def __rlshift__(self, other):
            return "its turn"

    whole, by = torch.tensor([[-8, 5], [127, 64], [3, -1]], dtype=torch.int8), torch.tensor([1, 2])
    unpatched = DTensor.__lshift__, DTensor.__rshift__
    with distrepro_fixes.apply("torch-dtensor-shift-returns-input"):
        for placement in (Shard(0), Shard(1), Replicate()):
            bits = before = placed(whole, placement)
            for plain_by, placed_by in [(1, 1), (by, placed(by, Replicate()))]:
                torch.testing.assert_close((bits << placed_by).full_tensor(), whole << plain_by)
                torch.testing.assert_close((bits >> placed_by).full_tensor(), whole >> plain_by)
            assert torch.equal(bits.full_tensor(), whole)
            assert bits << Reflecting() == "its turn"
            bits <<= 1
            assert bits is before
            assert torch.equal(bits.full_tensor(), whole << 1)
    assert (DTensor.__lshift__, DTensor.__rshift__) == unpatched


def check_plain_losses_can_still_be_scripted(folder):
    with distrepro_fixes.apply_all():
        loss = torch.jit.script(torch.nn.MSELoss())
    assert torch.equal(loss(X, Y), functional.mse_loss(X, Y))


def check_a_broadcast_fills_any_layout_and_refuses_only_gaps_without_waiting(folder):
    is_source = torch.distributed.get_rank() == 0
    with distrepro_fixes.apply("torch-192920"):
        for view in (lambda x: x, lambda x: x.T, lambda x: x[:, 1:3], lambda x: x[::2], lambda x: x[0, 0]):
            matrix = X.clone() if is_source else torch.zeros_like(X)
            expected = matrix.clone()
            view(expected).copy_(view(X))
            torch.distributed.broadcast(view(matrix), src=0)
            assert torch.equal(matrix, expected), matrix
        ones = torch.ones(1).expand(3) if is_source else torch.zeros(3)
        torch.distributed.broadcast(ones, 0)
        assert ones.tolist() == [1, 1, 1]
        torch.distributed.broadcast(X.clone().T, 0, async_op=True).wait()
        try:
            torch.distributed.broadcast(X.clone()[:, 0], 0, async_op=True)
        except ValueError:
            return
    raise AssertionError("a column was sent as if it were a row")


def check_a_divide_factor_counts_once_on_every_mesh(folder):
    with distrepro_fixes.apply("torch-fsdp2-divided-twice"):
        for shape in ((4, 1), (2, 2), (1, 4)):
            mesh = init_device_mesh("cpu", shape, mesh_dim_names=("copy", "shard"))
            ways = [(True, torch.float32, None), (False, torch.float32, torch.float16)]
            ways.append((False, torch.float16, None))
            if shape[1] == 1:  # here the copy's division is the only one, and must stay
                ways.append((False, torch.float16, torch.float32))
            for is_forced, dtype, reduce_dtype in ways:
                policy = MixedPrecisionPolicy(reduce_dtype=reduce_dtype)
                model = fully_shard(Scale().to(dtype), mesh=mesh, mp_policy=policy)
                model.set_force_sum_reduction_for_comms(is_forced)
                model.set_gradient_divide_factor(8)
                model(batch(1, torch.device("cpu")).to(dtype)).sum().backward()
                assert gradient(model.weight) == 4 / 8, (shape, is_forced, dtype, reduce_dtype)


def check_a_state_from_before_the_fix_loads_beside_a_parameter_that_was_never_trained(folder):
    def build():
        model = torch.nn.Linear(1, 1)
        model.bias.requires_grad_(False)
        return model, torch.optim.Adam(model.parameters())

    model, optimizer = build()
    model(torch.ones(1)).sum().backward()
    optimizer.step()
    saved, expected = (
        copy.deepcopy(get_optimizer_state_dict(model, optimizer)),
        optimizer.state_dict()["state"],
    )
    with distrepro_fixes.apply("torch-192202"):
        model, optimizer = build()
        set_optimizer_state_dict(model, optimizer, saved)
    torch.testing.assert_close(optimizer.state_dict()["state"], expected)
