"""Text classification with Trainer: ``python sequence_classifier.py MODEL DATA.jsonl OUTPUT_DIR [CHECKPOINT]``."""

import json
import sys
from pathlib import Path

from datasets import Dataset
from peft import LoraConfig, TaskType, get_peft_model
from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments

model_name, data_file, output_dir, *checkpoint = sys.argv[1:]

tokenizer = AutoTokenizer.from_pretrained(model_name)
dataset = Dataset.from_list([json.loads(line) for line in Path(data_file).read_text().splitlines()])
dataset = dataset.map(lambda batch: tokenizer(batch["text"]), batched=True)
model = AutoModelForSequenceClassification.from_pretrained(model_name, num_labels=3)

config = LoraConfig(task_type=TaskType.SEQ_CLS, r=4, lora_alpha=16)
model = get_peft_model(model, config)
model.print_trainable_parameters()

args = TrainingArguments(
    output_dir,
    max_steps=4,
    save_steps=2,
    eval_strategy="steps",
    eval_steps=2,
    load_best_model_at_end=True,
    logging_steps=1,
    per_device_train_batch_size=4,
    learning_rate=1e-2,
    weight_decay=0.01,
    use_cpu=True,
    report_to="none",
)
trainer = Trainer(model=model, args=args, train_dataset=dataset, eval_dataset=dataset, processing_class=tokenizer)
trainer.train(resume_from_checkpoint=checkpoint[0] if checkpoint else None)
model.save_pretrained(output_dir)
