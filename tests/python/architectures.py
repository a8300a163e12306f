"""Compares `weights=` with from_pretrained, for each of Transformers' architectures that can be built tiny.

usage: python tests/python/architectures.py [MODEL_TYPE]...
"""

import collections
import contextlib
import re
import signal
import sys
import tempfile
import warnings
from pathlib import Path

import torch
import transformers
from transformers.models.auto import modeling_auto

import shardline
from support import on_ranks

# For each model type, the class is from the first of these that has one.
HEADS = ("IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "MASKED_LM", "CAUSAL_LM")
HEADS += ("OBJECT_DETECTION", "IMAGE_CLASSIFICATION", "SEMANTIC_SEGMENTATION", "DEPTH_ESTIMATION")
CLASSES = collections.ChainMap(
    *(getattr(modeling_auto, f"MODEL_FOR_{head}_MAPPING_NAMES") for head in HEADS),
    modeling_auto.MODEL_MAPPING_NAMES,
)
#: The most that a setting may be, by the first pattern that its name matches.
LIMITS = {
    r"(token|pad|bos|eos|sep)_(id|index)$": 1,
    r"vocab": 128,
    r"first_k_dense|num_dense_layers": 1,
    r"(^|_)(n|num)_.*layers?$|^(en|de)coder_layers$|^depth$": 4,
    r"experts_per|top_?k|n_group": 1,
    r"experts": 12,
    r"heads?$": 2,
    r"head_(dim|size)|lora_rank|^d_kv$": 32,
    r"size$|dim$|^d_|n_embd|n_inner|width|channels$|position|ctx": 64,
}
MOST_PARAMETERS = 130e6


def shrink(config, spared):
    """`spared` matches the settings that stay as they are."""
    for name, value in list(vars(config).items()):
        if isinstance(value, transformers.PreTrainedConfig):
            shrink(value, spared)
        elif type(value) is int and not re.search(spared, name):
            limit = next((most for pattern, most in LIMITS.items() if re.search(pattern, name)), value)
            vars(config)[name] = min(value, limit)
    for name, value in list(vars(config).items()):
        if isinstance(value, list) and re.search(r"layer_types|layers_block_type|per_layer|no_rope", name):
            vars(config)[name] = value[: getattr(config, "num_hidden_layers", len(value))]
    return config


def tiny(model_type, folder):
    """Saves a model whose values all differ, and returns what from_pretrained makes of that."""
    name = CLASSES[model_type]
    # Settings depend on each other, so it tries leaving some alone.
    for spared in ("^$", "layer|depth", "size|dim|head|^d_|channels|width", ""):
        with contextlib.suppress(Exception):
            kind = getattr(transformers, name if isinstance(name, str) else name[0])
            with torch.device("meta"):
                model = kind(shrink(kind.config_class(), spared))
            if sum(each.numel() for each in model.parameters()) > MOST_PARAMETERS:
                continue
            model.to_empty(device="cpu").tie_weights()
            for tensor in model.state_dict().values():
                tensor.uniform_() if tensor.is_floating_point() else tensor.zero_()
            model.save_pretrained(folder)
            loaded = kind.from_pretrained(folder)
            # A few models set some elements to constants as they load, which real files hold already.
            if not all(map(torch.equal, model.state_dict().values(), loaded.state_dict().values())):
                loaded.save_pretrained(folder)
                loaded = kind.from_pretrained(folder)
            return loaded
    return None


def tensors_of(model):
    return dict(model.named_parameters()) | dict(model.named_buffers())


def compare(model_type):
    """False if Transformers itself cannot build, save and load a tiny one."""
    with tempfile.TemporaryDirectory() as folder:
        if (expected := tiny(model_type, folder)) is None:
            return False
        with torch.device("meta"):
            model = type(expected)._from_config(expected.config)
        engine = shardline.ShardedEngine(model, torch.optim.SGD(model.parameters()), weights=folder)
        same = {"atol": 0, "rtol": 0, "equal_nan": True, "check_device": False}
        torch.testing.assert_close(tensors_of(model), tensors_of(expected), **same)
        engine.export(exported := Path(folder, "exported"), "1GB")
        torch.testing.assert_close(
            type(model).from_pretrained(exported).state_dict(), model.state_dict(), **same
        )
    return True


def main():
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    counts = collections.Counter()
    for model_type in sys.argv[1:] or sorted(CLASSES):
        with tempfile.TemporaryFile("w+") as result:

            @on_ranks(1)
            def run(model_type=model_type, result=result):
                signal.alarm(60)
                try:
                    outcome = "equal" if compare(model_type) else "not built"
                except Exception as error:
                    is_named = isinstance(error, (shardline.Error, ValueError))
                    outcome = f"{'refused' if is_named else 'different'}: {error!r:.300}"
                print(outcome, file=result, flush=True)

            with contextlib.suppress(AssertionError):
                run()
            outcome = (result.seek(0) or result.read().strip()) or "not built: it took too long"
        counts[outcome.partition(":")[0]] += 1
        print(f"{model_type:32} {outcome}", flush=True)
    print(dict(counts))
    sys.exit(counts["different"] > 0)


if __name__ == "__main__":
    main()
