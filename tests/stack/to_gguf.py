#!/usr/bin/env python3
"""Converts a small Llama-style model from Hugging Face to GGUF: to_gguf.py REPOSITORY FILE."""

import json
import sys
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from huggingface_hub import hf_hub_download


def download(name: str) -> bytes:
    return Path(hf_hub_download(sys.argv[1], name)).read_bytes()


def add_shape(writer: Any, config: dict[str, Any]) -> None:
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])


def add_tokenizer(writer: Any, config: dict[str, Any]) -> None:
    tokenizer = json.loads(download("tokenizer.json"))
    vocabulary, special = tokenizer["model"]["vocab"], {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(vocabulary, key=vocabulary.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens])
    writer.add_token_merges(
        [pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer["model"]["merges"]]
    )
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_chat_template(json.loads(download("tokenizer_config.json"))["chat_template"])


def add_weights(writer: Any, config: dict[str, Any]) -> None:
    stored = download("model.safetensors")
    start = 8 + int.from_bytes(stored[:8], "little")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    rotated = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for name, entry in json.loads(stored[8:start]).items():
        if name == "__metadata__":
            continue
        first, last = entry["data_offsets"]
        # A bfloat16 is the top half of a float32.
        halves = np.frombuffer(stored[start + first : start + last], np.uint16)
        weights = (halves.astype(np.uint32) << 16).view(np.float32).reshape(entry["shape"])
        if heads := rotated.get(name.split(".")[-2]):
            # llama.cpp wants each head's rotary pairs side by side.
            weights = weights.reshape(heads, 2, -1, weights.shape[1]).swapaxes(1, 2).reshape(weights.shape)
        writer.add_tensor(names.get_name(name, (".weight",)), weights.astype("f2" if weights.ndim > 1 else "f4"))


def main() -> None:
    config, writer = json.loads(download("config.json")), gguf.GGUFWriter(sys.argv[2], "llama")
    for add in (add_shape, add_tokenizer, add_weights):
        add(writer, config)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main()
