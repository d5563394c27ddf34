"""Builds checkpoints whose acceptance rate is known in advance. Nothing is downloaded, not even a tokenizer.

Each model is a lookup table in the shape of a transformer. A token's embedding is a random code of signs, the layers
are dense but add almost nothing to it, and the head maps the code to the token's successor. So every kernel does its
full work, while greedy decoding walks one fixed cycle through the vocabulary. A draft knows the right successor of a
stated share of the tokens, and that share is the chance that a proposal is accepted if those before it were.
"""

import functools
import itertools
import json
import string
from dataclasses import dataclass, replace
from random import Random

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SPECIAL_TOKENS = ("<unk>", "<s>", "</s>")
CONTEXT = 4096
# The cycle stays within the vocabulary of a published EAGLE-3 head.
EAGLE3_VOCAB = 32000
_TOP_LOGIT = 32.0  # far enough above the others that sampling at temperature 1 follows the cycle too
_LAYER_GAIN = 0.005  # the size of what a layer adds to the residual stream, whose entries are 1 or -1
_SHARD_BYTES = 2 << 30


@dataclass(frozen=True, kw_only=True)
class Shape:
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    model_type: str = "qwen3"

    def config(self, **more):
        return transformers.AutoConfig.for_model(
            self.model_type,
            num_hidden_layers=self.layers,
            hidden_size=self.hidden,
            intermediate_size=self.intermediate,
            num_attention_heads=self.heads,
            num_key_value_heads=self.kv_heads,
            head_dim=self.head_dim,
            vocab_size=self.vocab,
            max_position_embeddings=CONTEXT,
            tie_word_embeddings=False,
            bos_token_id=SPECIAL_TOKENS.index("<s>"),
            eos_token_id=SPECIAL_TOKENS.index("</s>"),
            dtype="bfloat16",
            **more,
        )


ONE_LAYER = Shape(
    layers=1, hidden=64, intermediate=128, heads=4, kv_heads=2, head_dim=16, vocab=256, model_type="llama"
)
_TINY = Shape(layers=8, hidden=256, intermediate=512, heads=4, kv_heads=2, head_dim=64, vocab=1024)
_QWEN3_8B = Shape(layers=36, hidden=4096, intermediate=12288, heads=32, kv_heads=8, head_dim=128, vocab=151936)
_QWEN3_06B = replace(_QWEN3_8B, layers=28, hidden=1024, intermediate=3072, heads=16)
# A target and its draft.
PRESETS = {
    "tiny": (_TINY, replace(_TINY, layers=2, hidden=128, intermediate=256, heads=2)),
    "qwen3-8b": (_QWEN3_8B, _QWEN3_06B),
    "qwen3-32b": (replace(_QWEN3_8B, layers=64, hidden=5120, intermediate=25600, heads=64), _QWEN3_06B),
}


def cycle_tokens(vocab):
    """The tokens that a model can produce. A prompt must end in one of them."""
    return range(len(SPECIAL_TOKENS), min(vocab, EAGLE3_VOCAB))


@functools.cache
def successors(vocab, acceptance=1.0):
    """The token that follows each token of the cycle, for a model that agrees with the target at this rate."""
    rng, tokens = Random(0), cycle_tokens(vocab)
    order = rng.sample(tokens, len(tokens))
    right = dict(itertools.pairwise([*order, order[0]]))
    # Each mistaken token takes the next one's successor, so that a row of the head still answers to one code.
    mistaken = rng.sample(tokens, round((1 - acceptance) * len(tokens)))
    return right | {token: right[other] for token, other in itertools.pairwise([*mistaken, *mistaken[:1]])}


def continuation(vocab, token, count):
    """What a target writes after a prompt that ends in `token`."""
    table = successors(vocab)
    return [token := table[token] for _ in range(count)]


def build_model(folder, shape, acceptance=1.0):
    """Write a target, or with a lower `acceptance` a draft for any target of the same vocabulary."""
    with torch.device("meta"):
        skeleton = transformers.AutoModelForCausalLM.from_config(shape.config())
    codes = _codes(shape)
    tables = {"model.embed_tokens.weight": codes, "lm_head.weight": _head(codes, shape.vocab, acceptance)}
    tensors = (
        (name, tables[name] if name in tables else _filler(name, parameter.shape))
        for name, parameter in skeleton.named_parameters()
    )
    return _save(folder, shape.config(architectures=[type(skeleton).__name__]), tensors)


def build_eagle3_head(folder, target, acceptance):
    """Write an EAGLE-3 head for a target of this shape. It shares the target's embeddings, as published heads do.

    Its residual stream arrives with the code of the previous token, and the current token's code enters only through
    attention. So each position attends to itself, and its value is the new code less the old one. Only as much of a
    code as fits in the values is used.
    """
    hidden, width, group = target.hidden, target.kv_heads * target.head_dim, target.heads // target.kv_heads
    draft_vocab = min(target.vocab, EAGLE3_VOCAB)
    # Attention reads the normalised embedding and the normalised residual stream, side by side.
    new_code = torch.eye(width, 2 * hidden)
    old_code = new_code.roll(hidden, dims=1) * (width / hidden) ** 0.5
    keys = 3 * new_code  # sharp enough that a query's own key takes all the weight
    # The rows of the values that each query head is given.
    by_query_head = torch.arange(width).view(target.kv_heads, -1).repeat_interleave(group, dim=0).flatten()
    first_code = torch.eye(hidden, 3 * hidden)
    first_code[width:] = 0
    head = torch.zeros(draft_vocab, hidden)
    head[:, :width] = _head(_codes(target)[:, :width], target.vocab, acceptance)[:draft_vocab]

    tensors = {
        "fc.weight": first_code,
        "midlayer.self_attn.q_proj.weight": keys[by_query_head],
        "midlayer.self_attn.k_proj.weight": keys,
        "midlayer.self_attn.v_proj.weight": new_code - old_code,
        "midlayer.self_attn.o_proj.weight": torch.eye(hidden, width)[:, by_query_head] / group,
        "lm_head.weight": head,
        "d2t": torch.zeros(draft_vocab, dtype=torch.int64),
        "t2d": torch.arange(target.vocab) < draft_vocab,
    }
    fillers = {
        "midlayer.mlp.gate_proj.weight": (target.intermediate, hidden),
        "midlayer.mlp.up_proj.weight": (target.intermediate, hidden),
        "midlayer.mlp.down_proj.weight": (hidden, target.intermediate),
        "midlayer.input_layernorm.weight": (hidden,),
        "midlayer.hidden_norm.weight": (hidden,),
        "midlayer.post_attention_layernorm.weight": (hidden,),
        "norm.weight": (hidden,),
    }
    tensors |= {name: _filler(name, size) for name, size in fillers.items()}
    shape = replace(target, layers=1, model_type="llama")
    config = shape.config(architectures=["LlamaForCausalLMEagle3"], draft_vocab_size=draft_vocab)
    return _save(folder, config, tensors.items())


def _codes(shape):
    bits = torch.randint(2, (shape.vocab, shape.hidden), generator=torch.Generator().manual_seed(0), dtype=torch.int8)
    return (2 * bits - 1).bfloat16()


def _head(codes, vocab, acceptance):
    table = successors(vocab, acceptance)
    head = torch.zeros_like(codes)
    head[list(table.values())] = codes[list(table)] * (_TOP_LOGIT / codes.shape[1])
    return head


def _filler(name, size):
    """Norms are ones, and matrices are random: a GPU multiplies zeros with less power, and so at a higher clock."""
    if len(size) == 1:
        return torch.ones(size)
    gain = _LAYER_GAIN if name.endswith(("o_proj.weight", "down_proj.weight")) else 1.0
    device = "cuda" if torch.cuda.is_available() else "cpu"
    generator = torch.Generator(device).manual_seed(Random(name).getrandbits(63))
    matrix = torch.empty(size, dtype=torch.bfloat16, device=device)
    return matrix.normal_(std=gain * size[1] ** -0.5, generator=generator).cpu()


def _save(folder, config, tensors):
    """The config is written last, so a folder that has one is complete."""
    folder.mkdir(parents=True, exist_ok=True)
    files = {}
    for number, shard in enumerate(_shards(tensors)):
        file = f"model-{number:05}.safetensors"
        save_file(shard, folder / file, {"format": "pt"})
        files |= dict.fromkeys(shard, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    _tokenizer(config.vocab_size).save_pretrained(folder)
    config.save_pretrained(folder)
    return folder


def _shards(tensors):
    """Only one shard is in memory at a time."""
    shard = {}
    for name, tensor in tensors:
        if sum(each.nbytes for each in shard.values()) >= _SHARD_BYTES:
            yield shard
            shard = {}
        shard[name] = tensor.bfloat16() if tensor.is_floating_point() else tensor
    yield shard


def _tokenizer(vocab):
    """ASCII characters, then made-up words. Every token is whole text, so none holds a stream back."""
    space = "\u0120"  # as a byte-level tokenizer spells it
    characters = [space, *string.ascii_letters, *string.digits, *string.punctuation]
    words = (
        space + "".join(letters)
        for length in itertools.count(1)
        for letters in itertools.product(string.ascii_lowercase, repeat=length)
    )
    texts = itertools.islice(itertools.chain(SPECIAL_TOKENS, characters, words), vocab)
    unknown, begin, end = SPECIAL_TOKENS
    backend = Tokenizer(models.BPE({text: token for token, text in enumerate(texts)}, [], unk_token=unknown))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, unk_token=unknown, bos_token=begin, eos_token=end
    )
