"""Models for the tests, and the `transformers` float32 reference."""

import copy
import functools
import json
import random
import shutil
import threading
from pathlib import Path

import torch
import transformers
from huggingface_hub import hf_hub_download

from sglang_nebula.protocol.sampling import Sampling
from support import reference

VOCAB = 49152
SMALL_VOCAB = 320  # every byte, and SmolLM2's special tokens
# Two scores this close may swap places when sums are taken in another order.
NEAR_TIE = 2e-3
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")


@functools.cache
def smol(size):
    """A local folder, because a hub name costs each process seconds of retries for optional files."""
    name = f"HuggingFaceTB/SmolLM2-{size}-Instruct"
    files = ("config.json", "generation_config.json", "model.safetensors", "merges.txt", "vocab.json", *TOKENIZER_FILES)
    (folder,) = {Path(hf_hub_download(name, file)).parent for file in files}
    return str(folder)


@functools.cache
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(smol("135M"))


def chat(question):
    return f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"


def small_prompt(length, seed=0):
    return random.Random(seed).choices(range(20, SMALL_VOCAB), k=length)


class Models:
    """Tiny random models. Each draft is its target with a little noise.

    `llama` has SmolLM2's tokenizer. The others have only its first tokens, which makes them several times as fast.
    """

    def __init__(self, directory):
        self._directory = directory
        llama = self._tiny(transformers.LlamaConfig, context=8192)
        self.llama = self._save("llama", llama)
        self.llama_draft = self._save("llama-draft", disturbed(llama))
        with torch.no_grad():
            llama.lm_head.weight.neg_()
        self.llama_always_wrong = self._save("llama-always-wrong", llama)

        small = self._tiny(transformers.LlamaConfig, context=4096, vocab=SMALL_VOCAB)
        self.small = cut_tokenizer(self._save("small", small))
        self.small_draft = cut_tokenizer(self._save("small-draft", disturbed(small)))

        qwen3 = self._tiny(transformers.Qwen3Config, context=512, vocab=SMALL_VOCAB + 64)
        with torch.no_grad():
            qwen3.lm_head.weight[SMALL_VOCAB:] = 0  # as in a real model, padding is never likely
        self.qwen3 = cut_tokenizer(self._save("qwen3", qwen3))
        draft = disturbed(qwen3)
        draft.resize_token_embeddings(SMALL_VOCAB)
        draft.config.max_position_embeddings = 128
        self.qwen3_draft = cut_tokenizer(self._save("qwen3-draft", draft))

        deep = self._tiny(
            transformers.LlamaConfig, context=512, vocab=SMALL_VOCAB, layers=4, tied=True, attention_bias=True
        )
        with torch.no_grad():
            # Later layers change little, so that a guess from the first is often right.
            for layer in deep.model.layers[1:]:
                layer.self_attn.o_proj.weight *= 0.15
                layer.mlp.down_proj.weight *= 0.15
            # Only an adapter can know of this offset. It favours the end token, so that replies differ in length.
            offset = deep.model.layers[-1].self_attn.o_proj.bias.normal_(std=2.5)
            deep.lm_head.weight[2] += 0.07 * offset
        self.deep = cut_tokenizer(self._save("deep", deep))
        with torch.no_grad():
            deep.lm_head.weight += torch.randn_like(deep.lm_head.weight) * 0.02
        self.deep_tuned = cut_tokenizer(self._save("deep-tuned", deep))

    @functools.cached_property
    def unsplittable_draft(self):
        """For `small`, with a single head. It has the embeddings of `small_draft`, and is now and then right."""
        torch.manual_seed(0)
        config = transformers.AutoConfig.from_pretrained(self.small, num_attention_heads=1, num_key_value_heads=1)
        draft = transformers.AutoModelForCausalLM.from_config(config)
        weights = _load(self.small_draft).state_dict()
        for name, own in draft.state_dict().items():
            own.copy_(weights[name][tuple(map(slice, own.shape))])
        return cut_tokenizer(self._save("unsplittable-draft", draft))

    def config_only(self, name, config):
        """A model that has no weights to load."""
        config.save_pretrained(self._directory / name)
        return add_tokenizer(self._directory / name)

    def _tiny(self, config_class, context, vocab=VOCAB, layers=2, tied=False, **options):
        torch.manual_seed(0)
        config = config_class(
            vocab_size=vocab,
            hidden_size=64,
            intermediate_size=128,
            num_hidden_layers=layers,
            num_attention_heads=4,
            num_key_value_heads=2,
            head_dim=16,
            max_position_embeddings=context,
            tie_word_embeddings=tied,
            initializer_range=0.2,
            bos_token_id=1,
            eos_token_id=2,
            **options,
        )
        model = transformers.AutoModelForCausalLM.from_config(config)
        with torch.no_grad():
            model.lm_head.weight *= 2
        return model

    def _save(self, name, model):
        model.save_pretrained(self._directory / name)
        return add_tokenizer(self._directory / name)


def add_tokenizer(folder):
    for file in TOKENIZER_FILES:
        shutil.copy(Path(smol("135M"), file), folder)
    return str(folder)


def cut_tokenizer(folder):
    path = Path(folder, "tokenizer.json")
    whole = json.loads(path.read_text())
    vocab = whole["model"]["vocab"] = {text: id_ for text, id_ in whole["model"]["vocab"].items() if id_ < SMALL_VOCAB}
    pairs = [each.split(" ") if isinstance(each, str) else each for each in whole["model"]["merges"]]
    whole["model"]["merges"] = [pair for pair in pairs if {*pair, "".join(pair)} <= vocab.keys()]
    path.write_text(json.dumps(whole))
    return folder


def disturbed(model):
    model = copy.deepcopy(model)
    with torch.no_grad():
        model.lm_head.weight += torch.randn_like(model.lm_head.weight) * 0.02
    return model


# While it loads, `transformers` patches its own classes. Two threads can leave weights untied from then on.
_LOADING = threading.Lock()


@functools.lru_cache(maxsize=2)
def _load(path):
    sees = hasattr(transformers.AutoConfig.from_pretrained(path), "vision_config")
    kind = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    return kind.from_pretrained(path, dtype=torch.float32)


def load_reference(path):
    with _LOADING:
        return _load(path)


@torch.no_grad()
def teacher_forced(path, tokens, last=0):
    """Row i holds the logits for the token after `tokens[i]`. `last` keeps only that many final rows."""
    return load_reference(path)(torch.tensor([tokens]), logits_to_keep=last).logits[0]


def assert_target_chose(path, prompt, output, **sampling):
    """Each output token is the one that the model itself would take there, or is in a near-tie with it."""
    prompt = tokenizer().encode(prompt) if isinstance(prompt, str) else list(prompt)
    params, tokens = Sampling(prompt_length=len(prompt), **sampling), prompt + output
    assert output
    for index, logits in enumerate(teacher_forced(path, tokens[:-1], last=len(output))):
        scores = reference.scores(logits, params, tokens[: len(prompt) + index])
        assert scores.max() - scores[output[index]] < NEAR_TIE, f"token {index} is not the target's choice"
