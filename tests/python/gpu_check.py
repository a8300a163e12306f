"""What only a GPU can show of the Python package. `make gpu-check` runs it under torchrun."""

import os
import tempfile
import time

import torch
import torch.distributed as dist
import transformers

import shardline
from shardline.transformers import sharded

# In reverse, so that with several cards rank 0's GPU is not that of its LOCAL_RANK.
world = shardline.init(devices=list(reversed(range(torch.cuda.device_count()))))
assert dist.group.WORLD.bound_device_id == world.device, "torch.distributed is bound to another GPU"
ones = torch.ones(1, device=world.device)
dist.all_reduce(ones)
assert ones.item() == world.size

model = torch.nn.Linear(64, 64)
engine = shardline.ShardedEngine(model, torch.optim.SGD(model.parameters(), 0.1))


def step() -> bool:
    engine.backward(engine(torch.ones(64)).sum())
    return engine.step().applied


assert step()
torch.cuda.synchronize()
if "SHARDLINE_STAND_IN_CARDS" not in os.environ:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        doubled = 2 * ones
        time.sleep(1)  # the engine's monitor thread queries an event ten times meanwhile
    graph.replay()
    assert doubled.item() == 2 * world.size and step()
    print(f"rank {world.rank}: a graph was captured beside the engine")


def trained(kind):
    torch.manual_seed(0)
    sizes = {"hidden_size": 512, "intermediate_size": 2560, "num_hidden_layers": 1, "num_attention_heads": 4}
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, **sizes))
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(64, (32 * world.size, 8))]
    with tempfile.TemporaryDirectory() as folder:
        given = {"max_steps": 3, "learning_rate": 1e-3, "adam_epsilon": 1e-2, "save_strategy": "no"}
        arguments = transformers.TrainingArguments(folder, disable_tqdm=True, **given)
        kind(llama, arguments, train_dataset=rows).train()
    return llama.state_dict()


os.environ["LOCAL_RANK"] = str(world.device.index)  # the card that Trainer takes
expected = trained(transformers.Trainer)
for offload in (None, "all"):
    actual = trained(sharded(transformers.Trainer, stage=3, offload=offload))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
print(f"rank {world.rank}: torch.distributed is on {world.device}, and Trainer matches its DDP in stage 3")
