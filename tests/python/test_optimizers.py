"""Any optimizer class, against one process."""

import copy
import functools
import gc
import warnings
from fractions import Fraction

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
REFUSED = {"LBFGS": "closure", "SparseAdam": "sparse"}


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


class Custom(Optimizer):
    """SGD on `direction(optimizer, group, index, parameter)`."""

    def __init__(self, parameters, direction, **attributes):
        super().__init__(parameters, {"lr": 0.05})
        vars(self).update(attributes, direction=direction, count=0)

    @torch.no_grad()
    def step(self, closure=None):
        self.count += 1
        for group in self.param_groups:
            for index, p in enumerate(group["params"]):
                if p.grad is not None:
                    p.data = p.data - group["lr"] * self.direction(self, group, index, p)


def assert_matches(model, make, expected, stage=2, tolerance=2e-5, steps=5, **options):
    reference = copy.deepcopy(model)
    plain = make(reference.parameters())
    plain.register_step_pre_hook(lambda *_: nn.utils.clip_grad_norm_(reference.parameters(), 0.3) and None)
    engine = shardline.ShardedEngine(
        model, make(model.parameters()), stage, max_grad_norm=0.3, bucket_bytes=1024, **options
    )
    assert engine.rules == [expected]
    for step in range(steps):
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
    assert_matches(mlp(), lambda p: Cautious(p, 1e-2, eps=1e-2), "by tensor")
    assert_matches(mlp(), lambda p: Cautious(p, 1e-2, eps=1e-2), "by slice", rule="by slice")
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
def test_a_setting_that_comes_to_need_whole_tensors_is_followed():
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
    train(engine, [1])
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
def test_a_class_that_makes_its_state_in_the_first_step_alone_is_tried_again_in_the_middle_of_a_run():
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
    train(engine, [5])


@on_ranks(2)
def test_a_class_that_cannot_step_on_tiny_tensors_runs_with_a_warning():
    def by_blocks(optimizer, group, index, p):
        return (p.grad.view(-1, 16) / p.grad.view(-1, 16).norm(dim=1, keepdim=True)).view_as(p)

    with pytest.warns(UserWarning, match="Custom could not be tried.*invalid for input"):
        assert_matches(matrices(), lambda parameters: Custom(parameters, by_blocks), "by tensor")


@on_ranks(2)
def test_a_changed_setting_is_tried_with_state_of_the_classs_own_dtype():
    class Compact(torch.optim.SGD):
        def step(self, closure=None):
            for p in self.param_groups[0]["params"]:
                mean = self.state[p].setdefault("mean", torch.zeros_like(p, dtype=torch.bfloat16))
                p.grad.copy_(mean.lerp_(p.grad.sign().bfloat16(), 0.5))
            super().step()

    warnings.simplefilter("error", UserWarning)
    engine = assert_matches(mlp(), lambda parameters: Compact(parameters, 0.01), "by tensor")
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


def matches_with(make, loss=squared, steps=4, between=lambda model, optimizer, step: None, **options):
    """`make` takes the model."""
    model = mlp()
    reference = copy.deepcopy(model)
    plain = make(reference)
    engine = shardline.ShardedEngine(model, make(model), bucket_bytes=1024, **options)
    for step in range(steps):
        engine.backward(loss(engine, engine.world.rank, step))
        engine.step()
        plain_step(reference, plain, step, loss)
        between(model, engine.optimizer, step)
        between(reference, plain, step)
    assert_same_weights(model, reference)
    return engine, plain


def checkered(parameter):
    return torch.arange(parameter.numel()).view_as(parameter) % 3 > 0


def trust(p):
    return p.grad * p.norm() / (p.grad.norm() + 0.1)


def with_state(model, direction, **entries):
    optimizer = Custom(model.parameters(), direction)
    optimizer.state[model[0].weight].update(entries)
    return optimizer


def by_attribute(model):
    model[0].weight.mask = checkered(model[0].weight)
    return Custom(model.parameters(), lambda o, g, i, p: p.grad * getattr(p, "mask", p.new_ones(())).to(p))


CHOOSY = {
    "name": lambda m: Custom(
        m.named_parameters(), lambda o, g, i, p: p.grad if "2." in g["param_names"][i] else trust(p)
    ),
    "set": lambda m: Custom(
        m.parameters(), lambda o, g, i, p: trust(p) if p in o.chosen else p.grad, chosen={m[2].weight}
    ),
    "ids in a group": lambda m: Custom(
        [{"params": m.parameters(), "ids": [id(m[2].bias)], "first": [m[0].weight]}],
        lambda o, g, i, p: p.grad * (1 + 9 * (id(p) in g["ids"]) + 3 * (p is g["first"][0])),
    ),
    "position": lambda m: Custom(m.parameters(), lambda o, g, i, p: p.grad * (9, 1, 4, 0)[i]),
    "identity": lambda m: Custom(m.parameters(), lambda o, g, i, p: p.grad * (9 if p is m[2].weight else 1)),
    "size": lambda m: Custom(m.parameters(), lambda o, g, i, p: trust(p) if p.nbytes > 2000 else p.grad),
    "attribute": by_attribute,
    "mask in the state": lambda m: with_state(
        m, lambda o, g, i, p: 9 * p.grad * o.state[p].get("mask", 1), mask=checkered(m[0].weight)
    ),
    "rate in one state": lambda m: with_state(
        m, lambda o, g, i, p: p.grad * o.state[g["params"][0]]["rate"], rate=7.0
    ),
}


@pytest.mark.parametrize(("stage", "offload"), [(2, "optimizer"), (3, None)])
@on_ranks(3)
def test_an_unknown_class_sees_its_own_groups_parameters_and_state(stage, offload):
    warnings.simplefilter("error", UserWarning)
    for make in CHOOSY.values():
        assert matches_with(make, stage=stage, offload=offload)[0].rules == ["by tensor"]

    def mask_later(model, optimizer, step):
        if step == 1:
            optimizer.state[model[2].weight]["mask"] = checkered(model[2].weight.cpu())

    matches_with(CHOOSY["mask in the state"], between=mask_later, stage=stage, offload=offload)


@on_ranks(2)
def test_what_a_class_does_after_many_steps_and_to_all_of_its_tensors_is_followed():
    class Restarts(Lars):
        count = 0

        def step(self, closure=None):
            super().step()
            self.count += 1
            for p in self.param_groups[0]["params"] if self.count == 27 else ():
                p.data.div_(p.data.norm())
                self.state[p]["rows"]["sum"].mul_(0.1)

    for stage in (2, 3):
        matches_with(lambda m: Restarts(m.parameters()), steps=29, stage=stage, cache_bytes=8192)


@on_ranks(3)
def test_a_rank_with_nothing_to_update_in_a_group_follows_what_the_class_counts():
    class Counts(Optimizer):
        def __init__(self, groups):
            super().__init__(groups, {"lr": 0.3, "count": 0})

        def step(self, closure=None):
            for group in self.param_groups:
                if stepping := [p for p in group["params"] if p.grad is not None]:
                    group["count"] += 1
                    gradients = [p.grad for p in stepping]
                    torch._foreach_add_([p.data for p in stepping], gradients, alpha=-0.3 / group["count"])

    class Expects(Counts):
        def step(self, closure=None):
            for group in self.param_groups:
                group["count"] += 1
                weights, gradients = zip(*((p.data, p.grad) for p in group["params"]), strict=True)
                torch._foreach_add_(weights, gradients, alpha=-0.3 / group["count"])

    def groups(model):
        return [{"params": [model[0].weight]}, {"params": [model[0].bias, *model[2].parameters()]}]

    def add_group(model, optimizer, step):
        if step == 1:
            optimizer.add_param_group({"params": model[2].bias.requires_grad_()})

    def without_the_last(kind, model):
        model[2].bias.requires_grad_(False)
        return kind([{"params": [model[0].weight]}, {"params": [model[0].bias, model[2].weight]}])

    warnings.simplefilter("error", UserWarning)
    for kind in (Counts, Expects):
        engine, _ = matches_with(lambda m, kind=kind: kind(groups(m)))
        assert [group["count"] for group in engine.optimizer.param_groups] == [4, 4]
        matches_with(functools.partial(without_the_last, kind), between=add_group, stage=3)


@on_ranks(2)
def test_a_class_that_changes_a_weight_without_a_gradient_is_warned_of():
    class Decays(torch.optim.SGD):
        def step(self, closure=None):
            for p in self.param_groups[0]["params"]:
                p.data.mul_(0.9)
            super().step()

    model = nn.ModuleList([mlp(), nn.Linear(2, 2)])
    engine = shardline.ShardedEngine(model, Decays(model.parameters(), 0.1), stage=3)
    engine.backward(model[0](engine.place(torch.ones(16))).sum())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        engine.step()
    assert engine.world.any(any("which has no gradient" in str(each.message) for each in caught))


@on_ranks(2)
def test_the_trial_cannot_reach_the_users_tensors():
    class Holds(torch.optim.SGD):
        def step(self, closure=None):
            for p in self.model.parameters():
                p.data.mul_(0.9)
                p.visits = getattr(p, "visits", 0) + 1
            outside.data = outside.data + 1
            alias.zero_()
            torch.rand(())
            super().step()

    model, outside = mlp(), torch.zeros(3)
    before, alias = copy.deepcopy(model), model[0].weight.data
    optimizer = Holds(model.parameters(), 0.1)
    optimizer.model, state = model, torch.get_rng_state()
    with pytest.warns(UserWarning, match="Holds draws random numbers"):
        shardline.ShardedEngine(model, optimizer)
    assert_same_weights(model, before, 0)
    assert not outside.any() and not hasattr(model[0].weight, "visits") and state.equal(torch.get_rng_state())


@on_ranks(2)
def test_a_step_made_with_wraps_is_the_classs_own():
    class Halved(torch.optim.AdamW):
        @functools.wraps(torch.optim.AdamW.step)
        def step(self, closure=None):
            for p in self.param_groups[0]["params"]:
                if p.grad is not None:
                    p.grad.mul_(0.5)
            super().step()

    def scheduled(model):
        optimizer = Halved(model.parameters(), 1e-2, eps=1e-2)
        optimizer.scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        return optimizer

    adamw(mlp())  # torch wraps a class's step when it first makes one
    Halved.step.hooked = True
    warnings.simplefilter("error", UserWarning)
    engine, _ = matches_with(scheduled, between=lambda _, optimizer, step: optimizer.scheduler.step())
    assert engine.rules == ["by tensor"]


@on_ranks(2)
def test_rule_chooses_overrules_and_is_checked():
    def rmsprop(parameters):
        return torch.optim.RMSprop(parameters, 1e-2, eps=1e-2)

    assert_matches(mlp(), rmsprop, "by tensor", rule="by_tensor")
    model = mlp()
    optimizers = [Cautious(model[0].parameters()), adamw(model[2])]
    assert shardline.ShardedEngine(model, optimizers, rule=["by slice", None]).rules == ["by slice", "fused"]
    for make, rule, message in (
        (rmsprop, "fused", "'by slice' or 'by tensor' for RMSprop, not 'fused'"),
        (torch.optim.Adafactor, "by slice", "'by tensor' for Adafactor"),
        (Lars, "whole", "for Lars, not 'whole'"),
        (Lars, ["by tensor"] * 2, "2 entries for 1 optimizers"),
    ):
        with pytest.raises(ValueError, match=message):
            shardline.ShardedEngine(model, make(model.parameters()), rule=rule)
    with pytest.warns(UserWarning, match="Lars runs by slice, though"):
        shardline.ShardedEngine(model := mlp(), Lars(model.parameters()), rule="by slice")
    with pytest.warns(UserWarning, match="depends on other tensors"):
        shardline.ShardedEngine(model := mlp(), ClipsGlobally(model.parameters(), 0.1), rule="by tensor")


def with_a_scalar():
    model = mlp()
    model.gain = nn.Parameter(torch.tensor(2.0))
    model.register_forward_hook(lambda module, _, output: output * module.gain)
    return model


def test_a_checkpoint_of_one_rule_resumes_under_another_on_other_ranks(tmp_path):
    kinds = {
        "Cautious": lambda p: Cautious(p, 1e-2, eps=1e-2),
        "AdamW": lambda p: torch.optim.AdamW(p, 1e-2, eps=1e-2),
        "SGD": lambda p: torch.optim.SGD(p, 0.05, momentum=0.9, dampening=0.5),
        "NAdam": lambda p: torch.optim.NAdam(p, 1e-2, eps=1e-2),
    }

    def leg(steps, rule):
        for name, make in kinds.items():
            torch.manual_seed(0)
            reference = copy.deepcopy(model := with_a_scalar())
            engine = shardline.ShardedEngine(model, make(model.parameters()), bucket_bytes=1024, rule=rule)
            if steps.start:
                engine.load(tmp_path / name)
            for step in steps:
                engine.backward(squared(engine, 0, step))
                engine.step()
            engine.save(tmp_path / name)
            plain = make(reference.parameters())
            for step in range(steps.stop):
                plain_step(reference, plain, step, lambda forward, _, step: squared(forward, 0, step))
            assert_same_weights(model, reference)

    for ranks, start, rule in ((2, 0, "by slice"), (3, 2, "by tensor"), (2, 4, None), (3, 6, "by slice")):
        on_ranks(ranks)(leg)(range(start, start + 2), rule)


class Projector:
    def __init__(self, gradient):
        self.basis = torch.linalg.qr(gradient.reshape(len(gradient), -1).t()).Q[:, :1]
        self.dtype = gradient.dtype


class Packed(torch.Tensor):
    """A tensor subclass that holds other tensors, as 8-bit state does."""

    def __new__(cls, signs, scale):
        packed = torch.Tensor._make_wrapper_subclass(cls, signs.shape, device=signs.device)
        packed.signs, packed.scale = signs, scale
        return packed

    def __tensor_flatten__(self):
        return ["signs"], self.scale

    @staticmethod
    def __tensor_unflatten__(inner, scale, size, stride):
        return Packed(inner["signs"], scale)

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError(func)


class Keeps(Optimizer):
    """Has objects and float keys in its state, a tensor for its rate, and a count in its own state_dict()."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": torch.tensor(5e-3), "training": True})
        self.total = 0
        for p in self.param_groups[0]["params"]:
            self.state[p]["means"] = {0.5: torch.zeros_like(p), 0.9: torch.zeros_like(p)}

    def state_dict(self):
        return super().state_dict() | {"total": self.total}

    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)
        self.total = state_dict["total"]

    @torch.no_grad()
    def step(self, closure=None):
        group = self.param_groups[0]
        assert group["training"] and isinstance(group["lr"], torch.Tensor)
        self.total += 1
        for p in filter(lambda p: p.grad is not None, group["params"]):
            state = self.state[p]
            if "projector" not in state:
                state["projector"] = Projector(p.grad)
                state["first"] = Packed(p.sign().to(torch.int8), 1e-3)
            p.add_(state["first"].signs * state["first"].scale)
            scale = state["projector"].basis.to(state["projector"].dtype).abs().sum() * self.total
            for beta, mean in state["means"].items():
                p.sub_(mean.lerp_(p.grad, 1 - beta) * scale * group["lr"])


def test_all_that_a_class_keeps_is_saved(tmp_path):
    def leg(steps):
        warnings.simplefilter("error", UserWarning)
        reference = copy.deepcopy(model := mlp())
        engine = shardline.ShardedEngine(model, Keeps(model.parameters()), stage=3)
        if steps.start:
            engine.load(tmp_path)
        engine.optimizer.param_groups[0]["training"] = True
        for step in steps:
            engine.backward(squared(engine, 0, step))
            engine.step()
        engine.optimizer.param_groups[0]["training"] = False
        engine.save(tmp_path)
        plain = Keeps(reference.parameters())
        for step in range(steps.stop):
            plain_step(reference, plain, step, lambda forward, _, step: squared(forward, 0, step))
        assert_same_weights(model, reference)
        assert engine.optimizer.state_dict()["total"] == steps.stop

    on_ranks(2)(leg)(range(2))
    on_ranks(3)(leg)(range(2, 4))


@on_ranks(2)
def test_what_would_fail_later_is_refused_at_wrapping_with_the_true_reason():
    def adapts(optimizer, group, index, p):
        group["d"] = group.get("d", 0) + 1e-9 * p.grad.norm().item()
        return p.grad * 1e-9  # its first steps are too small to see

    def decays(optimizer, group, index, p):
        return p.grad + p * group["weight_decay"] / sum(each.grad is not None for each in group["params"])

    def keeps(optimizer, group, index, p):
        optimizer.state[p]["share"] = Fraction(1, 3)
        return p.grad

    def averages(optimizer, group, index, p):
        if index == 0:
            average.data.lerp_(p, 0.1)
        elif index == 2:
            average.data.mul_(0.5)
        return p.grad

    class Outside(Custom):
        def state_dict(self):
            return super().state_dict() | {"norms": self.norms}

    def notes(optimizer, group, index, p):
        optimizer.norms[index] = p.grad.norm().item()
        return p.grad

    model = mlp()
    average = copy.deepcopy(model[0].weight)
    for optimizer, reason in (
        (Custom(model.parameters(), adapts), r"computes param_groups\[0\]\['d'\] from its tensors"),
        (Custom([{"params": model.parameters(), "weight_decay": 1e-6}], decays), "depends on other tensors"),
        (Custom(model.parameters(), keeps), "holds a Fraction, which cannot be saved"),
        (Custom(model.parameters(), averages), "depends on other tensors"),
        (Custom(model.parameters(), lambda *_: torch.distributed.all_reduce(torch.ones(1))), "communicates"),
        (Outside(model.parameters(), notes, norms={}), r"state_dict\(\) adds values of single tensors"),
    ):
        with pytest.raises(ValueError, match=f"cannot be partitioned: .*{reason}"):
            shardline.ShardedEngine(model, optimizer)


@on_ranks(2)
def test_classes_with_numbers_in_their_state_reload_in_16_bits_and_take_a_group_beside_a_scalar():
    for kind in (torch.optim.NAdam, torch.optim.ASGD):
        engines = []
        for reloads in (False, True):
            torch.manual_seed(0)
            model = with_a_scalar()
            model[2].requires_grad_(False)
            optimizer = kind([model.gain, *model[0].parameters()], 1e-2)
            engines.append(engine := shardline.ShardedEngine(model, optimizer, precision="bf16"))
            train(engine, range(2))
            if reloads:
                optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
            optimizer.add_param_group({"params": model[2].requires_grad_().parameters()})
            train(engine, range(2, 4))
            assert optimizer.state[model[2].bias]["step"] == 2 and optimizer.state[model.gain]["step"] == 4
        torch.testing.assert_close(*(engine.master_weights() for engine in engines), atol=0, rtol=0)


@pytest.mark.parametrize("stage", [2, 3])
@on_ranks(2)
def test_the_optimizer_of_a_dropped_engine_is_wrapped_again(stage):
    for make in (
        adamw,
        lambda m: torch.optim.NAdam(m.parameters(), eps=1e-2),
        lambda m: Lars(m.parameters()),
    ):
        reference = copy.deepcopy(model := mlp())
        optimizer, plain = make(model), make(reference)
        for steps in (range(2), range(2, 4)):
            train(shardline.ShardedEngine(model, optimizer, stage), steps)
            gc.collect()
        for step in range(4):
            plain_step(reference, plain, step)
        assert_same_weights(model, reference)
