"""Image classification with a plain loop: ``python timm_loop.py WEIGHTS DATA.pt OUTPUT_DIR [CHECKPOINT]``."""

import sys
from pathlib import Path

import timm
import torch
from peft import LoraConfig, get_peft_model

weights_file, data_file, output_dir, *checkpoint = sys.argv[1:]

images, labels = torch.load(data_file)
model = timm.create_model("test_vit", img_size=32, depth=2, checkpoint_path=weights_file)
model.reset_classifier(3)

config = LoraConfig(r=4, lora_alpha=8, target_modules=r".*\.(attn\.qkv|mlp\.fc\d)", modules_to_save=["head"])
model = get_peft_model(model, config)
model.print_trainable_parameters()

optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
losses = []
if checkpoint:
    state = torch.load(checkpoint[0])
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    losses = state["losses"]

Path(output_dir).mkdir(parents=True, exist_ok=True)
model.train()
for epoch in range(len(losses), 4):
    loss = torch.nn.functional.cross_entropy(model(images), labels)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "losses": losses}
    torch.save(state, Path(output_dir, f"checkpoint-{epoch + 1}"))

model.save_pretrained(output_dir)
