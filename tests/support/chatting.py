"""A user's script: python chatting.py CONFIG ROWS asks LLaMA-Factory's `ChatModel` each row's question."""

import json
import sys
from pathlib import Path

import yaml
from llamafactory.chat import ChatModel

model = ChatModel(yaml.safe_load(Path(sys.argv[1]).read_text()))
for number, row in enumerate(map(json.loads, Path(sys.argv[2]).read_text().splitlines())):
    if number % 2:
        print("Answer:", repr("".join(model.stream_chat(row["messages"][:1], videos=row["videos"]))))
    else:
        print("Prompt tokens:", model.chat(row["messages"][:1], videos=row["videos"])[0].prompt_length)
