"""The published models that the benchmarks serve."""

from pathlib import Path

from huggingface_hub import hf_hub_download

FILES = ("config.json", "generation_config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json")


def smol(size):
    (folder,) = {Path(hf_hub_download(f"HuggingFaceTB/SmolLM2-{size}-Instruct", file)).parent for file in FILES}
    return str(folder)
