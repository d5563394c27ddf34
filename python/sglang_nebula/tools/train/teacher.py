"""The target model, in `transformers`: its replies, and the hidden states along them."""

from collections.abc import Callable, Sequence
from random import Random
from typing import Any, NamedTuple

import torch
import transformers
from safetensors import SafetensorError

from sglang_nebula.heads.exit_state import unit_rms
from sglang_nebula.heads.format import Base
from sglang_nebula.heads.storage import mark_tokens
from sglang_nebula.tools.train.decoding import grow_in_place, share_kv_heads
from sglang_nebula.tools.train.eagle3_head import feature_layers
from sglang_nebula.tools.train.errors import TrainingError

_TEMPERATURE = 0.8
_LEAST_LIVE = 7 / 8  # of a batch's rows. Taking the ended ones out copies the KV of all others.


class Question(NamedTuple):
    prompt: list[int]
    seed: int | None = None  # None for the greedy reply


class Reply(NamedTuple):
    """Hidden states at unit RMS. Those from the prompt's last token on each predict one token of the reply."""

    exit: torch.Tensor  # [prompt + reply - 1, hidden], after the exit layer. For EAGLE-3, its three inputs as they are.
    final: torch.Tensor  # [reply, hidden], before the final norm
    has_ended: torch.Tensor  # by itself, and not at the limit
    tokens: torch.Tensor  # [prompt + reply]


class Teacher:
    def __init__(
        self, path: str, stages: int, exit_layer: int | None, *, trust_remote_code: bool, for_eagle3: bool = False
    ) -> None:
        """Without an `exit_layer`, it is where SGLang ends the first of `stages`."""
        self._path, self._options = path, {"trust_remote_code": trust_remote_code}
        self.tokenizer = self._read(transformers.AutoTokenizer)
        config = self.config = self._read(transformers.AutoConfig).get_text_config()
        layers = config.num_hidden_layers
        self.feature_layers = feature_layers(layers) if for_eagle3 else ()
        if sorted({*self.feature_layers}) != list(self.feature_layers):
            raise TrainingError(f"{path} has {layers} layers, and an EAGLE-3 head needs a target with 7 or more")
        exit_layer = exit_layer or layers // stages
        if not 0 < exit_layer < layers:
            raise TrainingError(f"{path} has {layers} layers, so the exit must be from 1 to {layers - 1}")
        self.base = Base(path, config.model_type, config.hidden_size, layers, config.vocab_size, exit_layer)

    def load(self) -> None:
        options: dict[str, object] = {"dtype": torch.float32}
        if torch.cuda.is_available():
            options = {"device_map": "auto", "dtype": "auto"}
        elif self.config.dtype is torch.bfloat16 and torch.cpu.get_capabilities().get("avx512_bf16"):
            options = {"dtype": torch.bfloat16}
        self._model = self._read(transformers.AutoModelForCausalLM, **options).requires_grad_(False)
        share_kv_heads(self._model)
        decoder = self._model.get_decoder()
        if not (hasattr(decoder, "layers") and hasattr(decoder, "norm")):
            raise TrainingError(f"{self._path} is not a stack of decoder layers with a final norm")
        self._norm, self._head = decoder.norm, self._model.get_output_embeddings()
        self.device: torch.device = self._head.weight.device
        self.dtype: torch.dtype = self._head.weight.dtype
        self.mark: torch.Tensor = self._model.get_input_embeddings().weight[mark_tokens(self.base)].float().cpu()
        self._seen: dict[str, torch.Tensor] = {}
        self._embeddings = self._model.get_input_embeddings()
        taps = {str(each): decoder.layers[each] for each in self.feature_layers or [self.base.exit_layer]}
        for name, module in (taps | {"final": decoder.norm}).items():
            module.register_forward_pre_hook(self._keeper(name))

    def drop_layers(self) -> None:
        """`answer` no longer works."""
        del self._model
        torch.cuda.empty_cache()

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """Through the frozen norm and head."""
        logits: torch.Tensor = self._head(self._norm(hidden.to(self._head.weight.dtype)))
        return logits.float()

    def embed(self, tokens: torch.Tensor) -> torch.Tensor:
        weight: torch.Tensor = self._embeddings.weight
        return weight[tokens.to(weight.device)].float().to(self.device)

    def output_rows(self, tokens: torch.Tensor) -> torch.Tensor:
        """The head's, with the final norm's weights in them."""
        ones = self._head.weight.new_ones(self.base.hidden_size)
        rows: torch.Tensor = self._head.weight[tokens] * self._norm(ones)
        return rows

    @torch.no_grad()
    def answer(
        self, questions: Sequence[Question], max_new_tokens: int, on_tokens: Callable[[int], object]
    ) -> list[Reply]:
        """One batch. Equal prompts are prefilled once, and replies that have ended leave it, unlike in `generate`."""
        model, stops = self._model, self._stop_tokens()
        prompts = list(dict.fromkeys(tuple(each.prompt) for each in questions))
        width = max(map(len, prompts))
        tokens = torch.tensor([(0,) * (width - len(each)) + each for each in prompts], device=model.device)
        mask = torch.tensor([[0] * (width - len(each)) + [1] * len(each) for each in prompts], device=model.device)
        row_of = {index: prompts.index(tuple(each.prompt)) for index, each in enumerate(questions)}  # of live ones
        draws = [None if each.seed is None else Random(each.seed) for each in questions]
        exits: list[list[torch.Tensor]] = [[] for _ in questions]
        finals: list[list[torch.Tensor]] = [[] for _ in questions]
        texts, cache = [each.prompt[:] for each in questions], None
        for step in range(max_new_tokens):
            positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
            output = model(tokens, mask, positions, past_key_values=cache, use_cache=True, logits_to_keep=1)
            cache, logits = output.past_key_values, output.logits[list(row_of.values()), 0]
            exit_states, final_states = self._exit_states(), unit_rms(self._seen["final"][:, -1:]).half().cpu()
            chosen = _choose(logits, [draws[index] for index in row_of])
            for (index, row), token in zip(row_of.items(), chosen, strict=True):
                exits[index].append(exit_states[row, -len(texts[index]) :])
                finals[index].append(final_states[row])
                texts[index].append(token)
            on_tokens(len(row_of))
            if not (row_of := {index: row for index, row in row_of.items() if texts[index][-1] not in stops}):
                break
            if step == 0:
                grow_in_place(cache)
            if step == 0 or len(row_of) < _LEAST_LIVE * len(mask):
                rows = torch.tensor(list(row_of.values()))
                cache.batch_select_indices(rows)
                mask, row_of = mask[rows], {index: row for row, index in enumerate(row_of)}
            tokens = mask.new_zeros(len(mask), 1)
            tokens[list(row_of.values()), 0] = mask.new_tensor([texts[index][-1] for index in row_of])
            mask = torch.cat((mask, torch.ones_like(tokens)), dim=1)
        return [
            Reply(
                torch.cat(exits[index]), torch.cat(finals[index]), torch.tensor(index not in row_of), torch.tensor(text)
            )
            for index, text in enumerate(texts)
        ]

    def _exit_states(self) -> torch.Tensor:
        if self.feature_layers:  # some units would overflow float16
            return torch.cat([self._seen[str(each)].bfloat16().cpu() for each in self.feature_layers], -1)
        return unit_rms(self._seen[str(self.base.exit_layer)]).half().cpu()

    def _stop_tokens(self) -> set[int]:
        configured = self._model.generation_config.eos_token_id
        return {self.tokenizer.eos_token_id, *(configured if isinstance(configured, list) else [configured])}

    def _keeper(self, name: str) -> Callable[[Any, tuple[torch.Tensor, ...]], None]:
        def keep(module: Any, inputs: tuple[torch.Tensor, ...]) -> None:
            self._seen[name] = inputs[0].detach()

        return keep

    def _read(self, kind: Any, **options: Any) -> Any:
        try:
            return kind.from_pretrained(self._path, **self._options, **options)
        except (OSError, ValueError, SafetensorError) as error:
            raise TrainingError(f"cannot load {self._path}: {str(error).strip().splitlines()[0]}") from error


def _choose(logits: torch.Tensor, draws: list[Random | None]) -> list[int]:
    """A token for each row: a sampled one if it has a source of draws, or else the likeliest."""
    tokens = torch.empty(len(logits), dtype=torch.int64, device=logits.device)
    greedy = [row for row, each in enumerate(draws) if each is None]
    tokens[greedy] = logits[greedy].argmax(-1)
    if points := {row: each.random() for row, each in enumerate(draws) if each}:
        totals = (logits[list(points)].float() / _TEMPERATURE).softmax(-1).cumsum(-1)
        wanted = totals.new_tensor(list(points.values()))[:, None] * totals[:, -1:]
        tokens[list(points)] = torch.searchsorted(totals, wanted)[:, 0]
    return tokens.tolist()
