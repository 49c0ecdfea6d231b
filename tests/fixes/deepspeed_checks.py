"""What test_deepspeed.py runs on the ranks of a real release."""

import importlib
import inspect
import itertools
import random
import sys
import time
import warnings
from pathlib import Path
from unittest import mock

import deepspeed
import torch
from deepspeed.runtime.fp16.fused_optimizer import FP16_Optimizer
from deepspeed.utils import safe_get_full_grad, zero_to_fp32

import distrepro_fixes
from distrepro.invariants import nan_filled_memory
from distrepro_repros._deepspeed import Slope, mean_slope, slope_on, start_engine, weights_of, zero_settings
from distrepro_repros.deepspeed._runs import precision_settings
from distrepro_repros.deepspeed._universal import save_universal

FIXES = [case_id for case_id in distrepro_fixes.available() if case_id.startswith("deepspeed-")]
FP32_ACCUMULATION = {
    "bf16": {"enabled": True, "immediate_grad_update": False},
    "data_types": {"grad_accum_dtype": "fp32"},
}
comm = importlib.import_module("deepspeed.comm.comm")


class Stairs(Slope):
    """Each parameter has a gradient of its own, so that one cannot pass for its neighbour."""

    def forward(self, slope):
        return slope * sum(height * weight.sum() for height, weight in enumerate(self.parameters(), start=1))


class Chain(torch.nn.ModuleList):
    def forward(self, slope):
        return sum(link(slope) for link in self)


def my_slope():
    return slope_on(torch.distributed.get_rank())


def expect(found, expected):
    assert found == expected, f"found {found}, expected {expected}"


def apply(*names):
    return [distrepro_fixes.apply(f"deepspeed-{name}") for name in names]


def train(engine, steps):
    for _ in range(steps * engine.gradient_accumulation_steps()):
        engine.backward(engine(my_slope()))
        engine.step()


def stairs_after(steps, sizes):
    heights = [height for height, size in enumerate(sizes, start=1) for _ in range(size)]
    return [-1.0 * steps * height * mean_slope() for height in heights]


def check_training(sizes, **settings):
    model = Stairs(sizes)
    train(start_engine(model, **settings), steps=2)
    expect(weights_of(model), stairs_after(2, sizes))


def empty_parameter_inside_a_partition(stage, bf16):
    apply("8298")
    settings = FP32_ACCUMULATION if bf16 else {}
    for sizes in ([8, 0, 24], [1, 0, 0, 23], [0, 3, 0, 9, 0, 5, 0, 7]):
        check_training(sizes, zero_optimization=zero_settings(stage), **settings)


def gradients_beside_an_empty_parameter():
    apply("8298")
    sizes = [0, 4, 4, 0, 4, 4]  # on two ranks each partition starts with an empty one
    model = Stairs(sizes)
    engine = start_engine(model, zero_optimization=zero_settings(2))
    engine.backward(engine(my_slope()))
    gradients = [safe_get_full_grad(weight) for weight in model.parameters() if weight.numel()]
    expect(torch.cat(gradients).tolist(), stairs_after(-1, sizes))


def empty_parameters_anywhere(stage, offload):
    apply("8279", "8298")
    options = {"offload_optimizer": {"device": "cpu", "pin_memory": False}} if offload else {}
    check_training([0, 1, 0, 11, 0, 12, 0], zero_optimization=zero_settings(stage, **options))


def empty_parameters_under_zero3():
    apply("zero3-empty-parameter")
    layouts = [[0, 5], [0, 0], [3, 0, 4, 0], [0]]
    model = Chain(map(Stairs, layouts))
    model[0].weight0 = torch.nn.Parameter(torch.zeros(3, 0))
    shapes = []
    model[0].register_forward_hook(lambda link, *_: shapes.append(link.weight0.shape))
    train(start_engine(model, zero_optimization=zero_settings(3, stage3_param_persistence_threshold=0)), 3)
    expect(weights_of(model), [weight for sizes in layouts for weight in stairs_after(3, sizes)])
    expect(shapes, [(3, 0)] * 3)
    for together in (list(model[0].parameters()), list(model[1].parameters())):
        for weight in together:
            weight.partition()
        together[0].all_gather_coalesced(together).wait()
        expect([weight.shape for weight in together], [weight.ds_shape for weight in together])


def all_reduce_fetch():
    apply("8158")
    model = Stairs([1, 7, 2, 5])
    options = {"stage3_use_all_reduce_for_fetch_params": True, "stage3_param_persistence_threshold": 0}
    with nan_filled_memory():
        engine = start_engine(model, zero_optimization=zero_settings(3, **options))
        train(engine, steps=2)
        loss = engine(1).item()
    heights = [-weight for weight in stairs_after(1, [1, 7, 2, 5])]
    expect(loss, -2 * sum(height**2 for height in heights) / mean_slope())


def offloaded_passes(stage):
    apply("7981")
    settings = zero_settings(stage, offload_optimizer={"device": "cpu", "pin_memory": False})
    model, total = Stairs([5, 7]), 0
    engine = start_engine(model, zero_optimization=settings)
    for factors in ([1, 2, 4, 8], [16], [32, 64]):
        for count, factor in enumerate(factors, start=1):
            engine.set_gradient_accumulation_boundary(count == len(factors))
            engine.backward(engine(factor * my_slope()))
        engine.step()
        total += sum(factors)
        expect(weights_of(model), stairs_after(total, [5, 7]))
    check_training([5, 7], zero_optimization=settings, gradient_accumulation_steps=4)


def bf16_resume(folder, order, saved_with_fix):
    def start():
        model = Stairs([2, 3])
        optimizer = torch.optim.SGD(model.parameters(), lr=1.0, momentum=0.5)
        return model, start_engine(model, optimizer, bf16={"enabled": True})

    handles = dict(zip(order, apply(*order), strict=True))
    _, engine = start()
    train(engine, steps=1)
    if not saved_with_fix:
        handles["7786"].undo()
    engine.save_checkpoint(folder)
    apply("7786")
    model, engine = start()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        engine.load_checkpoint(folder)
    train(engine, steps=1)
    expect(weights_of(model), stairs_after(2.5 if saved_with_fix else 2, [2, 3]))
    expect(any("without its optimizer state" in str(note.message) for note in caught), not saved_with_fix)


def same_with(name, program):
    expected = program()
    (handle,) = apply(name)
    expect(program(), expected)
    handle.undo()
    return expected


def fp32_checkpoint_in_bf16(folder):
    trained = Stairs([2, 3])
    engine = start_engine(trained)
    train(engine, steps=1)
    engine.save_checkpoint(folder)

    def program():
        model = Stairs([2, 3])
        start_engine(model, bf16={"enabled": True}).load_checkpoint(folder)
        return weights_of(model)

    expect(same_with("7786", program), weights_of(trained))


def discarded_pass():
    def program():
        model = Stairs([5, 7])
        settings = zero_settings(2, offload_optimizer={"device": "cpu", "pin_memory": False})
        engine = start_engine(model, zero_optimization=settings)
        for is_last, slope in ((False, 8), (True, 0)):  # leaves a sum on the host
            engine.set_gradient_accumulation_boundary(is_last)
            engine.backward(engine(slope))
        engine.step()
        before = weights_of(model)
        engine.backward(engine(64))
        engine.zero_grad()
        engine.backward(engine(my_slope()))
        engine.step()
        return [now - then for now, then in zip(weights_of(model), before, strict=True)]

    expect(same_with("7981", program), stairs_after(1, [5, 7]))


def dropped_handles():
    def program():
        box = torch.zeros(1)
        torch.distributed.barrier()
        if torch.distributed.get_rank():
            deepspeed.comm.irecv(box, 0)
            found = box.item()
        else:
            time.sleep(0.3)
            deepspeed.comm.isend(box + 7, 1)
            found = 7.0
        return found

    expect(same_with("8303", program), 7.0)


def barrier_beside_an_accelerator_without_one():
    def program():
        with mock.patch.object(torch._C, "_get_accelerator", return_value=torch.device("mps")):
            return deepspeed.comm.barrier(device_ids=[0])

    same_with("8312", program)


def leading_empty_parameter(stage):
    def program():
        model = Stairs([0, 8, 8])
        train(start_engine(model, zero_optimization=zero_settings(stage)), steps=2)
        return weights_of(model)

    expect(same_with("8279", program), stairs_after(2, [0, 8, 8]))


def needless_fixes(expected):
    needless = [case_id for case_id in FIXES if not distrepro_fixes.apply(case_id).case_ids]
    expect([case_id.removeprefix("deepspeed-") for case_id in needless], list(map(str, expected)))


def unknown_offload_code():
    optimizer = deepspeed.runtime.zero.stage_1_and_2.DeepSpeedZeroOptimizer
    with mock.patch.object(optimizer, "copy_grads_in_partition", lambda self, param: self.renamed(param)):
        try:
            message = str(apply("7981"))
        except RuntimeError as error:
            message = str(error)
    assert "was not applied" in message, f"found {message}"


def barrier_on_ccl():
    """The real backend class, with a recorder for its compiled library."""
    apply("8312")
    backend = object.__new__(comm.CCLBackend)
    backend.ccl_comm_op, backend.available_coll = mock.Mock(), ["barrier"]
    assert "device_ids" not in inspect.signature(backend.barrier).parameters, "this release's barrier has it"
    with mock.patch.object(comm, "cdb", backend):
        deepspeed.comm.barrier()
        deepspeed.comm.barrier(device_ids=[0])
    expect(backend.ccl_comm_op.barrier.call_args_list, [mock.call([0, 1], False)] * 2)


def communication_log():
    deepspeed.comm.configure(enabled=True, prof_all=True)
    apply("8312", "8303")
    expect(comm.comms_logger.comms_dict, {})
    rank = torch.distributed.get_rank()
    inbox = torch.zeros(1)
    transfers = [deepspeed.comm.irecv(inbox, 1 - rank), deepspeed.comm.isend(torch.ones(1), 1 - rank)]
    for transfer in transfers:
        transfer.wait()
    deepspeed.comm.barrier(device_ids=[rank])
    expect((inbox.item(), sorted(comm.comms_logger.comms_dict)), (1.0, ["barrier", "irecv", "isend"]))


def functions():
    """Every function of DeepSpeed's modules and classes, by its place."""
    modules = [module for name, module in sys.modules.items() if name.partition(".")[0] == "deepspeed"]
    classes = [value for module in modules for value in vars(module).values() if type(value) is type]
    return {
        (owner, name): value
        for owner in itertools.chain(modules, classes)
        for name, value in vars(owner).items()
        if inspect.isfunction(value)
    }


def all_fixes_together(seed):
    shuffled = random.Random(seed).sample
    for case_id in FIXES:
        importlib.import_module(f"distrepro_fixes.{case_id.replace('-', '_')}")
    before = functions()
    handles = [distrepro_fixes.apply(case_id) for case_id in shuffled(FIXES * 2, 2 * len(FIXES))]
    assert functions() != before, "nothing was patched"
    sizes = [1, 0, 15, 0]
    check_training(sizes, bf16={"enabled": True})
    check_training(
        sizes, zero_optimization=zero_settings(1), gradient_accumulation_steps=2, **FP32_ACCUMULATION
    )
    check_training(sizes, zero_optimization=zero_settings(2))
    check_training(sizes, zero_optimization=zero_settings(3, stage3_param_persistence_threshold=0))
    for handle in shuffled(handles, len(handles)):
        handle.undo()
    after = functions()
    expect([place for place in before if after.get(place) is not before[place]], [])


def nothing_was_compiled():
    expect(comm.cdb.shm_comm_op, None)


def fused_wrapper(engine):
    """What the engine builds for FusedAdam, which would have to be compiled, around a torch optimizer."""
    optimizer = torch.optim.SGD(engine.module.parameters(), lr=1.0, weight_decay=0.5)
    return FP16_Optimizer(optimizer, deepspeed=engine, low_precision_dtype=torch.bfloat16)


def filled_with(value):
    model = Stairs([2, 3])
    for weight in model.parameters():
        torch.nn.init.constant_(weight, value)
    return model


def checkpoint_of_other_groups(folder):
    def start(value, is_split):
        model = filled_with(value)
        groups = [{"params": [each]} for each in model.parameters()] if is_split else model.parameters()
        return start_engine(model, torch.optim.Adam(groups, lr=0.25), bf16={"enabled": True})

    apply("7786", "7837", "step-at-start")
    start(8.0, is_split=True).save_checkpoint(folder)
    engine = start(1.0, is_split=False)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        engine.load_checkpoint(folder)
    assert any("starts again" in str(warning.message) for warning in caught), "found no warning"
    train(engine, steps=1)
    expect(weights_of(engine.module), [7.75] * 5)


def no_step_at_start(folder):
    class Foreign(torch.optim.Adam):
        pass

    class OneBit(torch.optim.Adam):  # the real ones need a compressing backend
        __module__ = "deepspeed.runtime.fp16.onebit.adam"

    def start(kind=torch.optim.Adam):
        model = filled_with(1.0)
        optimizer = kind(model.parameters(), lr=0.25)
        return optimizer, start_engine(model, optimizer, bf16={"enabled": True})

    def counts(optimizer):
        return [int(state["step"]) for state in optimizer.state.values()]

    def fused_copy():
        return fused_wrapper(start()[1]).fp32_groups_flat[0].tolist()

    expect(fused_copy(), [0.5] * 5)
    apply("step-at-start")
    expect(fused_copy(), [1.0] * 5)
    expect((counts(start(Foreign)[0]), counts(start(OneBit)[0])), ([], [1, 1]))
    _, engine = start()
    train(engine, steps=2)
    engine.save_checkpoint(folder)
    optimizer, engine = start()
    engine.load_checkpoint(folder)  # into an optimizer that has no state yet
    train(engine, steps=1)
    expect((counts(optimizer), weights_of(engine.module)), ([3, 3], [0.25] * 5))


def warm_starts(folder):
    def start(value):
        return start_engine(filled_with(value), bf16={"enabled": True})

    def copy_of(engine):
        return torch.cat(engine.optimizer.fp32_groups[0]).tolist()

    apply("warm-start-undone")
    precise = 8 + 2**-10  # bf16 rounds it to 8
    engine = start(8.0)
    for copy in engine.optimizer.fp32_groups[0]:
        copy.data.fill_(precise)
    engine.save_checkpoint(folder)
    engine.load_checkpoint(folder, load_optimizer_states=False)
    expect(copy_of(engine), [precise] * 5)
    for with_state, expected in ((True, precise), (False, 8.0)):
        engine = start(1.0)
        engine.load_checkpoint(folder, load_optimizer_states=with_state)
        expect(copy_of(engine), [expected] * 5)
    engine = start(1.0)
    engine.optimizer = fused_wrapper(engine)
    engine.load_checkpoint(folder, load_optimizer_states=False)
    expect(engine.optimizer.fp32_groups_flat[0].tolist(), [8.0] * 5)


def training_after_a_universal_load(folder):
    def start(**settings):
        model = filled_with(1.0)
        first, second = model.parameters()
        groups = [{"params": [first], "weight_decay": 0.5}, {"params": [second], "weight_decay": 0.0}]
        # Without moments, the step count does not matter: a universal load gets that wrong too.
        optimizer = torch.optim.AdamW(groups, lr=0.25, betas=(0.0, 0.0))
        zero = zero_settings(3, stage3_param_persistence_threshold=0)
        return start_engine(model, optimizer, zero_optimization=zero, **settings)

    apply("universal-first-group")
    unbroken, resumed = start(), start(checkpoint={"load_universal": True})
    unbroken.optimizer.param_groups[1]["lr"] = 0.125  # as a schedule would; the new optimizer lacks it
    train(unbroken, steps=1)
    resumed.load_checkpoint(str(save_universal(unbroken, Path(folder))))
    for engine in (unbroken, resumed):
        train(engine, steps=2)
    expect(weights_of(resumed.module), weights_of(unbroken.module))


def export_of_frozen_weights(folder):
    for stage, excluded in itertools.product((1, 2, 3), (False, True)):
        model = filled_with(1.0)
        frozen, trained = model.parameters()
        frozen.requires_grad, model.tied = False, torch.nn.ParameterList([frozen])
        engine = start_engine(
            model, torch.optim.SGD([trained], lr=1.0), zero_optimization=zero_settings(stage)
        )
        engine.save_checkpoint(f"{folder}/{stage}{excluded}", exclude_frozen_parameters=excluded)
        with distrepro_fixes.apply("deepspeed-5439"):
            exported = zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint(f"{folder}/{stage}{excluded}")
        expect(set(exported), {"weight1"} if excluded else {"weight0", "weight1", "tied.0"})
        expect({value for weight in exported.values() for value in weight.tolist()}, {1.0})


def resume_across_a_fix(folder, fix):
    def start():
        model = Stairs([8, 16, 8, 24])
        zero = zero_settings(1, round_robin_gradients=True, overlap_comm=True)
        optimizer = torch.optim.SGD(model.parameters(), lr=1.0, momentum=0.5)
        return start_engine(model, optimizer, gradient_accumulation_steps=2, zero_optimization=zero)

    unbroken = start()
    train(unbroken, steps=1)
    unbroken.save_checkpoint(folder)
    train(unbroken, steps=2)
    apply(fix)
    resumed = start()
    resumed.load_checkpoint(folder)
    train(resumed, steps=2)
    expect(weights_of(resumed.module), weights_of(unbroken.module))


def loss_scaled_once(with_fused):
    apply("8393")
    fp16 = precision_settings("fp16")["fp16"] | {"loss_scale": 0, "initial_scale_power": 4, "hysteresis": 1}
    ways = [(False, 0), (False, 1)]
    if with_fused:
        ways.append((True, 0))
    for fused, stage in ways:
        model = Stairs([4, 4])
        # The engine chooses its other wrapper by the optimizer's class.
        with mock.patch("deepspeed.runtime.engine.FusedAdam", torch.optim.SGD if fused else torch.optim.Adam):
            engine = start_engine(
                model, fp16=fp16, gradient_accumulation_steps=2, zero_optimization=zero_settings(stage)
            )
        expect(isinstance(engine.optimizer, FP16_Optimizer), fused)
        # The first step overflows, but only if it is scaled.
        for slope in (2**13, 2**13, *[my_slope()] * 4):
            loss = engine(slope)
            expect(engine.backward(loss).item(), loss.item() / 2)
            engine.step()
        expect((fused, stage, weights_of(model)), (fused, stage, stairs_after(2, [4, 4])))
