"""Any optimizer class, against one process."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.optim import Optimizer

import shardline
from support import adamw, assert_same_weights, mlp, on_ranks, plain_step, squared, train

STOCK = [
    kind
    for kind in vars(torch.optim).values()
    if isinstance(kind, type) and issubclass(kind, Optimizer) and kind is not Optimizer
]
NEED_WHOLE_TENSORS = {"Adafactor", "Muon"}
REFUSED = {"LBFGS": "closure", "SparseAdam": "dense"}


def matrices():
    return nn.Sequential(nn.Linear(16, 37, bias=False), nn.Tanh(), nn.Linear(37, 16, bias=False))


class Lars(Optimizer):
    """Needs the norms of a whole tensor, and keeps nested state of other shapes."""

    def __init__(self, parameters, lr=0.05):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for p in filter(lambda p: p.grad is not None, group["params"]):
                state = self.state[p].setdefault("rows", {"sum": p.new_zeros(len(p)), "count": 0})
                state["sum"] += p.grad.reshape(len(p), -1).square().mean(1)
                state["count"] += 1
                scale = p.norm() / (p.grad.norm() + state["sum"].sum() + 0.1) / state["count"]
                p.sub_(p.grad * scale, alpha=group["lr"])


class Cautious(torch.optim.AdamW):
    def step(self, closure=None):
        for group in self.param_groups:
            for p in group["params"]:
                p.grad.tanh_()
        return super().step(closure)


class ClipsGlobally(torch.optim.SGD):
    def step(self, closure=None):
        nn.utils.clip_grad_norm_([p for group in self.param_groups for p in group["params"]], 1.0)
        return super().step(closure)


def assert_matches(model, make, rule, stage=2, tolerance=2e-5):
    reference = copy.deepcopy(model)
    plain = make(reference.parameters())
    plain.register_step_pre_hook(lambda *_: nn.utils.clip_grad_norm_(reference.parameters(), 0.3) and None)
    engine = shardline.ShardedEngine(
        model, make(model.parameters()), stage, max_grad_norm=0.3, bucket_bytes=1024
    )
    assert engine.rules == [rule]
    for step in range(5):
        train(engine, [step])
        plain_step(reference, plain, step)
    assert_same_weights(model, reference, tolerance)
    ours, theirs = (optimizer.state_dict()["state"] for optimizer in (engine.optimizer, plain))
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=1e-4, check_device=False)
    return engine


@pytest.mark.parametrize("stage", [1, 2, 3])
@on_ranks(3)
def test_every_class_of_torch_matches_one_process_or_is_refused(stage):
    assert len(STOCK) >= 15
    for kind in STOCK:
        name, model = kind.__name__, matrices()
        if name in REFUSED:
            with pytest.raises(ValueError, match=f"{name} cannot be partitioned: .*{REFUSED[name]}"):
                shardline.ShardedEngine(model, kind(model.parameters()), stage)
            continue
        options = {"eps": 1e-2} if isinstance(kind(model.parameters()).defaults.get("eps"), float) else {}
        rule = "by tensor" if name in NEED_WHOLE_TENSORS else "by slice"
        assert_matches(
            model,
            lambda parameters, kind=kind, options=options: kind(parameters, lr=1e-2, **options),
            "fused" if name in ("Adam", "AdamW", "SGD") else rule,
            stage,
            # Muon iterates in bf16, which magnifies the order of the gradients' sum.
            2e-3 if name == "Muon" else 2e-5,
        )


@on_ranks(3)
def test_the_users_own_classes_match_one_process_with_partitioned_state():
    class Renamed(torch.optim.AdamW):
        pass

    assert_matches(mlp(), lambda p: Renamed(p, 1e-2, eps=1e-2), "fused")
    assert_matches(mlp(), lambda p: Cautious(p, 1e-2, eps=1e-2), "by slice")
    assert_matches(mlp(), Lars, "by tensor")
    engine = assert_matches(mlp(), lambda p: torch.optim.Adam(p, 1e-2, eps=1e-2, amsgrad=True), "by slice")
    whole = 3 * sum(parameter.nbytes for parameter in engine.parameters())
    assert engine.memory().optimizer == pytest.approx(whole / 3, rel=0.15)


@on_ranks(1)
def test_a_class_that_couples_tensors_is_refused_and_left_as_it_was():
    model = mlp()
    reference, optimizer = copy.deepcopy(model), ClipsGlobally(model.parameters(), 0.1)
    with pytest.raises(ValueError, match=r"ClipsGlobally cannot be partitioned: .*other tensors"):
        shardline.ShardedEngine(model, optimizer)
    plain_step(model, optimizer, 0)
    plain_step(reference, ClipsGlobally(reference.parameters(), 0.1), 0)
    assert_same_weights(model, reference, 0)


@on_ranks(2)
def test_a_setting_that_comes_to_need_whole_tensors_is_refused_until_the_model_is_wrapped_again():
    class Trusting(torch.optim.SGD):
        def step(self, closure=None):
            for group in self.param_groups:
                for p in group["params"] if group["weight_decay"] else ():
                    p.grad.mul_(p.detach().norm() / p.grad.norm())
            super().step()

    model = mlp()
    reference = copy.deepcopy(model)
    ours, plain = (Trusting(net.parameters(), 0.01, momentum=0.9) for net in (model, reference))
    engine = shardline.ShardedEngine(model, ours)
    train(engine, [0])
    plain_step(reference, plain, 0)
    ours.param_groups[0]["weight_decay"] = plain.param_groups[0]["weight_decay"] = 0.1
    with pytest.raises(ValueError, match="changed setting needs whole tensors"):
        train(engine, [1])
    ours.zero_grad()
    train(shardline.ShardedEngine(model, ours), [1])
    plain_step(reference, plain, 1)
    assert_same_weights(model, reference)


class Switchable(Lars):
    """Couples its tensors once a flag is set in a group, on itself or on a parameter."""

    together = False

    def step(self, closure=None):
        group = self.param_groups[0]
        if group.get("together") or self.together or any(vars(p).get("together") for p in group["params"]):
            nn.utils.clip_grad_norm_(group["params"], 1.0)
        super().step()


@on_ranks(2)
def test_a_flag_that_comes_to_couple_whole_tensors_is_refused_wherever_it_is_kept():
    for holder in (lambda o: o.param_groups[0], vars, lambda o: vars(o.param_groups[0]["params"][0])):
        model = mlp()
        engine = shardline.ShardedEngine(model, Switchable(model.parameters()))
        train(engine, [0])
        before = copy.deepcopy(model)
        holder(engine.optimizer)["together"] = True
        with pytest.raises(ValueError, match=r"Switchable cannot be partitioned: .*other tensors"):
            train(engine, [1])
        assert_same_weights(model, before, 0)


@on_ranks(2)
def test_a_class_that_makes_its_state_in_the_first_step_alone_runs_and_warns_of_a_changed_setting():
    class StartsOnce(Optimizer):
        def __init__(self, parameters):
            super().__init__(parameters, {"steps": 0, "decay": 0.0})

        @torch.no_grad()
        def step(self, closure=None):
            group = self.param_groups[0]
            group["steps"] += 1
            for p in group["params"]:
                if group["steps"] == 1:
                    self.state[p]["rows"] = p.new_ones(len(p))
                rows = self.state[p]["rows"].add_(p.grad.reshape(len(p), -1).square().mean(1))
                p.mul_(1 - group["decay"]).sub_(p.grad / rows.sum())

    warnings.simplefilter("error", UserWarning)
    engine = assert_matches(mlp(), StartsOnce, "by tensor")
    engine.optimizer.param_groups[0]["decay"] = 0.01
    with pytest.warns(UserWarning, match="setting of StartsOnce changed.*KeyError"):
        train(engine, [5])
    train(engine, [6])


@on_ranks(2)
def test_a_changed_setting_is_tried_with_state_of_the_classs_own_dtype():
    class Compact(torch.optim.SGD):
        def step(self, closure=None):
            for p in self.param_groups[0]["params"]:
                mean = self.state[p].setdefault("mean", torch.zeros_like(p, dtype=torch.bfloat16))
                p.grad.copy_(mean.lerp_(p.grad.sign().bfloat16(), 0.5))
            super().step()

    warnings.simplefilter("error", UserWarning)
    engine = assert_matches(mlp(), lambda parameters: Compact(parameters, 0.01), "by slice")
    engine.optimizer.param_groups[0]["weight_decay"] = 0.1
    train(engine, [5])


@on_ranks(2)
def test_a_closure_is_refused_only_by_a_class_that_does_more_than_call_it():
    class ByLoss(torch.optim.SGD):
        def step(self, closure=None):
            loss = closure() if closure else 1.0
            rate = float(loss) if self.param_groups[0]["momentum"] else 1.0
            for p in self.param_groups[0]["params"]:
                p.data.sub_(p.grad, alpha=0.01 * rate)

    for kind in (torch.optim.RMSprop, ByLoss):
        model = mlp()
        engine = shardline.ShardedEngine(model, kind(model.parameters()))

        def closure(engine=engine):
            (loss := squared(engine, 0, 0)).backward()
            return loss

        before = squared(engine, 0, 0).item()
        assert engine.optimizer.step(closure).item() == before != squared(engine, 0, 0).item()
    engine.optimizer.param_groups[0]["momentum"] = 0.9
    with pytest.raises(ValueError, match=r"ByLoss cannot be partitioned: .* closure"):
        engine.optimizer.step(closure)


@on_ranks(2)
def test_a_class_that_reads_a_mask_on_its_parameter_gets_whole_tensors():
    class Masked(torch.optim.SGD):
        def step(self, closure=None):
            for p in self.param_groups[0]["params"]:
                p.grad.mul_(getattr(p, "mask", 1))
            super().step()

    def masked(parameters):
        first, *rest = parameters
        first.mask = torch.arange(first.numel(), device=first.device).view_as(first) % 3 > 0
        return Masked([first, *rest], 0.1)

    assert_matches(mlp(), masked, "by tensor")
    engine = assert_matches(mlp(), lambda parameters: Masked(parameters, 0.1), "by slice")
    masked(engine.parameters())
    with pytest.raises(ValueError, match="Wrap the model again"):
        train(engine, [5])


@on_ranks(2)
def test_any_class_gets_master_weights_loss_scaling_and_skipped_steps():
    warnings.simplefilter("ignore")
    for precision in ("bf16", "fp16"):
        for make in (lambda p: Lars(p, 1e-4), lambda p: torch.optim.Adagrad(p, 1e-4, eps=1e-2)):
            model = mlp().to(torch.bfloat16).float()
            start, reference = copy.deepcopy(model.state_dict()), copy.deepcopy(model)
            plain = make(reference.parameters())
            engine = shardline.ShardedEngine(model, make(model.parameters()), precision=precision)
            for step in range(4):
                engine.backward(squared(engine, engine.world.rank, step) * (torch.nan if step == 1 else 1))
                assert engine.step().applied == (step != 1)
                if step != 1:
                    plain_step(reference, plain, step)
            for name, master in engine.master_weights().items():
                moved = reference.state_dict()[name] - start[name]
                assert (master - start[name] - moved).norm() < 0.05 * moved.norm()


@on_ranks(2)
def test_a_list_steps_together_in_any_order_or_alone_with_its_schedulers():
    warnings.simplefilter("error", UserWarning)
    model = mlp()
    reference = copy.deepcopy(model)
    ours, plain = ([Lars(net[0].parameters()), adamw(net[2])] for net in (model, reference))
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(each, 0.8) for each in ours + plain]
    engine = shardline.ShardedEngine(model, ours, max_grad_norm=0.1, bucket_bytes=1024)
    assert engine.optimizers == ours and engine.rules == ["by tensor", "fused"]
    for step, order in enumerate([(), (0, 1), (1, 0), (1,), (0,), ()]):
        squared(engine, engine.world.rank, step).backward()
        for index in order:
            ours[index].step()
        model.zero_grad() if order else engine.step()
        for rank in range(2):
            (squared(reference, rank, step) / 2).backward()
        nn.utils.clip_grad_norm_(reference.parameters(), 0.1)
        for index in order or (0, 1):
            plain[index].step()
        reference.zero_grad()
        for scheduler in schedulers:
            scheduler.step()
    assert_same_weights(model, reference)
