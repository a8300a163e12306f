"""What only a GPU can show of the Python package. `make gpu-check` runs it under torchrun."""

import time

import torch
import torch.distributed as dist

import shardline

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
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    doubled = 2 * ones
    time.sleep(1)  # the engine's monitor thread queries an event ten times meanwhile
graph.replay()
assert doubled.item() == 2 * world.size and step()
print(
    f"rank {world.rank}: torch.distributed is on {world.device}, and a graph was captured beside the engine"
)
