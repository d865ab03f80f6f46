"""QLoRA with TRL's SFTTrainer: ``python qlora_sft.py MODEL DATA.jsonl OUTPUT_DIR [CHECKPOINT]``."""

import json
import sys
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig
from trl import SFTConfig, SFTTrainer

model_name, data_file, output_dir, *checkpoint = sys.argv[1:]

tokenizer = AutoTokenizer.from_pretrained(model_name)
dataset = Dataset.from_list([json.loads(line) for line in Path(data_file).read_text().splitlines()])
bnb_config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32)
model = AutoModelForCausalLM.from_pretrained(model_name, quantization_config=bnb_config, device_map="cpu")
model = prepare_model_for_kbit_training(model)

config = LoraConfig(r=4, lora_alpha=8, target_modules="all-linear", bias="none", task_type="CAUSAL_LM")
model = get_peft_model(model, config)
model.print_trainable_parameters()

args = SFTConfig(
    output_dir,
    max_steps=4,
    save_steps=2,
    logging_steps=1,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    learning_rate=5e-3,
    bf16=False,
    use_cpu=True,
    report_to="none",
)
trainer = SFTTrainer(model=model, args=args, train_dataset=dataset.remove_columns("label"), processing_class=tokenizer)
trainer.train(resume_from_checkpoint=checkpoint[0] if checkpoint else None)
trainer.save_model(output_dir)
