"""The model, optimizers and data of a program."""

import contextlib

import peft
import torch
from transformers import LlamaConfig, LlamaForCausalLM

#: Of each micro-batch. Any number of ranks up to three divides it.
ROWS = 6


def rows(step, micro, rank=0, size=1):
    ids = torch.randint(256, (ROWS, 6), generator=torch.Generator().manual_seed(10 * step + micro))
    return {"input_ids": ids.chunk(size)[rank], "labels": ids.chunk(size)[rank]}


def base_model(program, seed):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=256, tie_word_embeddings=program.tied, initializer_range=0.1, **sizes)
    return LlamaForCausalLM(config)


def build(program, seed=0, on_meta=False):
    with torch.device("meta") if on_meta else contextlib.nullcontext():
        model = base_model(program, seed)
        if program.frozen == "lora":
            config = peft.LoraConfig(r=4, target_modules=["v_proj", "down_proj"], init_lora_weights=False)
            model = peft.get_peft_model(model, config)
    if program.frozen == "layer":
        model.model.layers[0].requires_grad_(False)
    for name, module in model.named_modules():
        module.path = name
    return model


def copying(values):
    """An `init` that gives a model from build() these values."""

    def init(module):
        for name, parameter in module.named_parameters(recurse=False):
            parameter.copy_(values[f"{module.path}.{name}"])

    return init


class Normalised(torch.optim.Optimizer):
    """A user's own class, which needs each tensor whole."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.2})

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for parameter in (each for each in group["params"] if each.grad is not None):
                average = self.state[parameter].setdefault("average", torch.zeros_like(parameter))
                average.lerp_(parameter.grad, 0.5)
                parameter.sub_(average / (average.norm() + 0.05), alpha=group["lr"])
        return loss


def optimizer_for(program, groups):
    """The large epsilon keeps Adam from hiding a gradient of the wrong scale."""
    groups = [{"params": each} for each in groups]
    if program.optimizer == "sgd":
        return torch.optim.SGD(groups, 0.3, momentum=0.8)
    if program.optimizer == "by tensor":
        return Normalised(groups)
    kind = torch.optim.Adamax if program.optimizer == "by slice" else torch.optim.AdamW
    return kind(groups, 2e-2, eps=2e-2, weight_decay=0.01)
