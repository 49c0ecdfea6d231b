"""The fix for torch-164929, on more optimizers than its case has."""

import contextlib

import pytest

import distrepro_fixes

torch = pytest.importorskip("torch")
dcp = pytest.importorskip("torch.distributed.checkpoint")
state_dicts = pytest.importorskip("torch.distributed.checkpoint.state_dict")

MENDED = [
    ("Adam", {"weight_decay": 0.5, "amsgrad": True}),
    ("Adam", {"fused": True}),
    ("AdamW", {"foreach": True}),
    ("SGD", {"momentum": 0.9, "weight_decay": 0.5, "nesterov": True}),
    ("RMSprop", {"momentum": 0.9, "centered": True, "weight_decay": 0.5}),
    *((name, {"weight_decay": 0.5}) for name in ("Adadelta", "Adafactor", "Adamax", "NAdam", "RAdam")),
    ("ASGD", {}),
    ("Rprop", {}),
    ("Heir", {}),
]


class Heir(torch.optim.AdamW):
    pass


class OwnOptimizer(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            scale = self.state[parameter].setdefault("scale", torch.ones(())).mul_(0.5)
            parameter.data -= self.param_groups[0]["lr"] * scale * parameter.grad


def build(name, options):
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 2)
    return model, (globals().get(name) or getattr(torch.optim, name))(model.parameters(), lr=0.1, **options)


def trained(model, optimizer, get_before=None):
    for step in range(3):
        if step == get_before:
            state_dicts.get_optimizer_state_dict(model, optimizer)
        model(torch.ones(2)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.weight.detach()


@pytest.mark.parametrize("get_before", [0, 1])
@pytest.mark.parametrize(("name", "options"), MENDED)
def test_getting_the_state_does_not_change_the_run(name, options, get_before):
    with distrepro_fixes.apply("torch-164929"):
        got = trained(*build(name, options), get_before)
    torch.testing.assert_close(got, trained(*build(name, options)))


@pytest.mark.parametrize(("name", "options"), MENDED)
def test_a_state_from_before_the_first_step_resumes_rightly(name, options):
    resumed = build(name, options)
    with distrepro_fixes.apply("torch-164929"):
        saved = state_dicts.get_optimizer_state_dict(*build(name, options))
        state_dicts.set_optimizer_state_dict(*resumed, saved)
    torch.testing.assert_close(trained(*resumed), trained(*build(name, options)))


def test_a_load_in_place_still_reaches_the_optimizer():
    model, optimizer = build("Adam", {})
    with distrepro_fixes.apply("torch-164929"):
        state_dicts.get_optimizer_state_dict(model, optimizer)["state"]["bias"]["exp_avg"].fill_(3)
    assert optimizer.state[model.bias]["exp_avg"].tolist() == [3, 3]


@pytest.mark.parametrize(
    ("name", "options"),
    [("OwnOptimizer", {}), ("SGD", {"momentum": 0.9, "dampening": 0.5, "weight_decay": 0.5})],
)
def test_an_optimizer_whose_first_state_is_unknown_is_left_alone_and_named(name, options, caplog):
    with distrepro_fixes.apply("torch-164929"):
        got = trained(*build(name, options), get_before=0)
    assert torch.equal(got, trained(*build(name, options), get_before=0))
    assert f"torch has made this {name} take a step" in caplog.text


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("saved_with_the_fix", [False, True])
def test_a_checkpoint_loads_with_the_fix_and_without(tmp_path, saved_with_the_fix):
    first, second = build("NAdam", {}), build("NAdam", {})
    with distrepro_fixes.apply("torch-164929") if saved_with_the_fix else contextlib.nullcontext():
        trained(*first)
        dcp.save(state_dicts.get_optimizer_state_dict(*first), checkpoint_id=tmp_path)
    second[0].load_state_dict(first[0].state_dict())
    with contextlib.nullcontext() if saved_with_the_fix else distrepro_fixes.apply("torch-164929"):
        state = state_dicts.get_optimizer_state_dict(*second)
        dcp.load(state, checkpoint_id=tmp_path)
        state_dicts.set_optimizer_state_dict(*second, state)
    assert torch.equal(trained(*second), trained(*first))
