"""The training recipes behind `fused-peft finetune` and `fused-peft finetune-vqa`."""
