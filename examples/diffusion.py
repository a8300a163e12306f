"""Fine-tunes the UNet of a Stable Diffusion pipeline on a folder of captioned images."""

import argparse
from pathlib import Path

import numpy as np
import torch
from diffusers import DDPMScheduler, StableDiffusionPipeline
from PIL import Image, ImageOps

import shardline

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("images", type=Path, help="a folder with NAME.png, and its caption in NAME.txt")
parser.add_argument("--model", required=True, help="a pipeline's folder or hub id")
parser.add_argument("--output", default="tuned")
parser.add_argument("--size", type=int, default=512)
parser.add_argument("--steps", type=int, default=100)
args = parser.parse_args()

world = shardline.init()
if not (files := sorted(args.images.glob("*.png"))):
    raise SystemExit(f"{args.images} has no .png files.")
pipeline = StableDiffusionPipeline.from_pretrained(args.model)
schedule = DDPMScheduler.from_config(pipeline.scheduler.config)

optimizer = torch.optim.AdamW(pipeline.unet.train().parameters(), 1e-5)
unet = shardline.ShardedEngine(pipeline.unet, optimizer, stage=3, precision="bf16", max_grad_norm=1.0)
# An engine without an optimizer freezes its model, and partitions it too.
text_encoder = shardline.ShardedEngine(pipeline.text_encoder, None, stage=3, precision="bf16")
vae = shardline.ShardedEngine(pipeline.vae, None, stage=3)

torch.manual_seed(world.rank)  # each rank draws its own noise
for step in range(args.steps):
    file = files[(step * world.size + world.rank) % len(files)]
    image = ImageOps.fit(Image.open(file).convert("RGB"), (args.size, args.size))
    pixels = torch.tensor(np.array(image)).permute(2, 0, 1)[None] / 127.5 - 1
    caption = file.with_suffix(".txt").read_text()
    tokens = pipeline.tokenizer([caption], padding="max_length", truncation=True, return_tensors="pt")
    with torch.no_grad():
        prompt = text_encoder(tokens.input_ids).last_hidden_state
        latents = pipeline.vae.encode(vae.place(pixels)).latent_dist.sample()
        latents *= pipeline.vae.config.scaling_factor

    noise = torch.randn_like(latents)
    time = torch.randint(schedule.config.num_train_timesteps, (1,), device=world.device)
    wants_noise = schedule.config.prediction_type == "epsilon"
    target = noise if wants_noise else schedule.get_velocity(latents, noise, time)
    prediction = unet(schedule.add_noise(latents, noise, time), time, prompt).sample
    loss = torch.nn.functional.mse_loss(prediction.float(), target)
    unet.backward(loss)
    unet.step()
    if world.rank == 0:
        print(f"step {step + 1} loss {loss.item():.4f}")

if world.rank == 0:  # in stage 3 too, one rank can read all the weights
    pipeline.save_pretrained(args.output)
