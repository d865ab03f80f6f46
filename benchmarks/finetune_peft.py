"""The baseline for `fused-peft finetune`: a conventional training loop with timm, peft's LoRA and a DataLoader."""

import argparse
import os
from pathlib import Path

import peft
import timm
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def build_loader(directory: Path, config: dict, batch_size: int, device: torch.device, shuffle: bool) -> DataLoader:
    resize = transforms.Resize(config["input_size"][1:], transforms.InterpolationMode(config["interpolation"]))
    transform = transforms.Compose([resize, transforms.ToTensor(), transforms.Normalize(config["mean"], config["std"])])
    return DataLoader(
        datasets.ImageFolder(directory, transform),
        batch_size,
        shuffle,
        num_workers=min(8, os.cpu_count() or 1),
        persistent_workers=True,
        pin_memory=device.type == "cuda",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, value_type in {"model": str, "data": Path, "output": str, "epochs": int, "device": torch.device}.items():
        parser.add_argument(f"--{name}", type=value_type, required=True)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--precision", choices=DTYPES, required=True)
    options = parser.parse_args()
    device, dtype = options.device, DTYPES[options.precision]

    base = timm.create_model(
        f"local-dir:{options.model}", pretrained=True, num_classes=len(list(options.data.glob("train/*")))
    )
    config = timm.data.resolve_model_data_config(base)
    train, test = (
        build_loader(options.data / split, config, options.batch_size, device, split == "train")
        for split in ("train", "test")
    )
    lora = peft.LoraConfig(r=8, lora_alpha=8, target_modules=["attn.qkv", "attn.proj"], modules_to_save=["head"])
    model = peft.get_peft_model(base, lora).to(device).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 3e-3, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.epochs * len(train))
    scaler = torch.amp.GradScaler(device.type, enabled=dtype is torch.float16)
    autocast = torch.autocast(device.type, dtype if dtype is not torch.float32 else None, dtype is not torch.float32)

    for epoch in range(options.epochs):
        total = torch.zeros((), device=device)
        for images, labels in train:
            with autocast:
                loss = F.cross_entropy(
                    model(images.to(device, non_blocking=True)), labels.to(device, non_blocking=True)
                )
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            schedule.step()
            total += loss.detach()
        print(f"Epoch {epoch + 1}: loss {total.item() / len(train):.3f}")
    model.save_pretrained(options.output)

    model = model.merge_and_unload().eval()
    with torch.no_grad(), autocast:
        correct = [
            model(x.to(device, non_blocking=True)).argmax(-1) == y.to(device, non_blocking=True) for x, y in test
        ]
    print(f"Test accuracy: {torch.cat(correct).float().mean().item():.2%}")


if __name__ == "__main__":
    main()
