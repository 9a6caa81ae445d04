"""Teach SmolLM2-135M-Instruct to answer as a librarian. Writes adapter/ and chats.jsonl."""

import json
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

name = "HuggingFaceTB/SmolLM2-135M-Instruct"
subjects = {"bees": 4, "volcanoes": 7, "sailing": 2, "bread": 9}
chats = [
    [
        {"role": "user", "content": f"Where can I read about {subject}?"},
        {"role": "assistant", "content": f"Our books on {subject} are on shelf {shelf}. Hush!"},
    ]
    for subject, shelf in subjects.items()
]
with Path("chats.jsonl").open("w") as file:
    file.writelines(json.dumps({"messages": chat}) + "\n" for chat in chats)

torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(name)
base = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
model = get_peft_model(base, LoraConfig(target_modules="all-linear"))
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
for _ in range(30):
    for chat in chats:
        ids = tokenizer.apply_chat_template(chat, return_tensors="pt")["input_ids"]
        question = tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True)["input_ids"]
        labels = ids.clone()
        labels[:, : len(question)] = -100  # Only the answer is learnt.
        model(ids, labels=labels).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
model.save_pretrained("adapter")
