"""A training loop as it looks after a port. The comments give what DeepSpeed and FSDP2 had there."""

import torch
from torch import nn

import shardline

ACCUMULATE = 4

# DeepSpeed: deepspeed.init_distributed()
# FSDP2:     dist.init_process_group(), and torch.cuda.set_device(local_rank)
world = shardline.init()

# DeepSpeed: with deepspeed.zero.Init()
# FSDP2:     the meta device too, and later to_empty() and reset_parameters()
with torch.device("meta"):
    model = nn.Sequential(nn.Embedding(64, 32), nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 64))
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=5)

# DeepSpeed: deepspeed.initialize(model=model, optimizer=optimizer, config="ds_config.json")
# FSDP2:     fully_shard() on each layer and on the model, before the optimizer is made
engine = shardline.ShardedEngine(model, optimizer, stage=3, precision="bf16", max_grad_norm=1.0, init=True)

torch.manual_seed(world.rank)
for step in range(30):
    for _ in range(ACCUMULATE):
        ids = torch.randint(63, (32,), device=world.device)
        loss = nn.functional.cross_entropy(engine(ids).float(), ids + 1)
        # DeepSpeed: engine.backward(loss), which divides for you, and engine.step() after each
        # FSDP2:     (loss / ACCUMULATE).backward()
        engine.backward(loss / ACCUMULATE)
    # FSDP2:     clip_grad_norm_(), optimizer.step() and optimizer.zero_grad()
    result = engine.step()
    # DeepSpeed: stepped the scheduler for you
    scheduler.step()
    if world.rank == 0:
        # DeepSpeed: with deepspeed.zero.GatheredParameters(...), on all ranks
        # FSDP2:     weight.full_tensor(), on all ranks
        largest = model.get_parameter("1.weight").abs().max().item()
        print(f"step {step + 1} loss {loss.item():.3f} norm {result.grad_norm:.3f} largest {largest:.3f}")

# DeepSpeed: engine.save_checkpoint("checkpoint", client_state=...)
# FSDP2:     torch.distributed.checkpoint.save(...)
engine.save("ported/checkpoint", extra={"scheduler": scheduler.state_dict()})
# DeepSpeed: zero_to_fp32.py
# FSDP2:     get_model_state_dict(...) with full_state_dict=True
engine.export("ported/model.safetensors")
