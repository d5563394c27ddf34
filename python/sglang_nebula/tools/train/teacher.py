"""The target model, in `transformers`: its greedy replies, and the hidden states along them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from safetensors import SafetensorError

from sglang_nebula.heads.exit_state import unit_rms
from sglang_nebula.heads.format import Base
from sglang_nebula.heads.storage import mark_tokens
from sglang_nebula.tools.train.eagle3_head import feature_layers
from sglang_nebula.tools.train.errors import TrainingError


class Reply(NamedTuple):
    """Hidden states at unit RMS. Those from the prompt's last token on each predict one token of the reply."""

    exit: torch.Tensor  # [prompt + reply - 1, hidden], after the exit layer
    final: torch.Tensor  # [reply, hidden], before the final norm
    has_ended: torch.Tensor  # by itself, and not at the limit
    # Only for an EAGLE-3 head, `[prompt + reply]`. `exit` then has the inputs of its three layers, as they are.
    tokens: torch.Tensor | None = None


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
        on_gpu = torch.cuda.is_available()
        options = {"device_map": "auto", "dtype": "auto"} if on_gpu else {"dtype": torch.float32}
        self._model = self._read(transformers.AutoModelForCausalLM, **options).requires_grad_(False)
        decoder = self._model.get_decoder()
        if not (hasattr(decoder, "layers") and hasattr(decoder, "norm")):
            raise TrainingError(f"{self._path} is not a stack of decoder layers with a final norm")
        self._norm, self._head = decoder.norm, self._model.get_output_embeddings()
        self.device: torch.device = self._head.weight.device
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
    def answer(self, prompts: list[list[int]], max_new_tokens: int, on_tokens: Callable[[int], object]) -> list[Reply]:
        """One batch. A reply that ends leaves it at once, which `generate` does not offer."""
        model, width = self._model, max(map(len, prompts))
        tokens = torch.tensor([[0] * (width - len(each)) + each for each in prompts], device=model.device)
        mask = torch.tensor([[0] * (width - len(each)) + [1] * len(each) for each in prompts], device=model.device)
        stops, live, cache = self._stop_tokens(), list(range(len(prompts))), None
        exits: list[list[torch.Tensor]] = [[] for _ in prompts]
        finals: list[list[torch.Tensor]] = [[] for _ in prompts]
        texts = [each[:] for each in prompts]
        for _ in range(max_new_tokens):
            positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
            output = model(tokens, mask, positions, past_key_values=cache, use_cache=True, logits_to_keep=1)
            cache, tokens = output.past_key_values, output.logits.argmax(-1).to(model.device)
            exit_states, final_states = self._exit_states(), unit_rms(self._seen["final"][:, -1:]).half().cpu()
            for row, index in enumerate(live):
                exits[index].append(exit_states[row, -len(prompts[index]) :])
                finals[index].append(final_states[row])
                texts[index].append(int(tokens[row]))
            on_tokens(len(live))
            if len(rows := [row for row, (token,) in enumerate(tokens.tolist()) if token not in stops]) < len(live):
                if not (live := [live[row] for row in rows]):
                    break
                cache.batch_select_indices(torch.tensor(rows))
                tokens, mask = tokens[rows], mask[rows]
            mask = torch.cat((mask, torch.ones_like(tokens)), dim=1)
        return [
            Reply(torch.cat(exits[index]), torch.cat(finals[index]), torch.tensor(index not in live), text)
            for index, text in enumerate(torch.tensor(each) if self.feature_layers else None for each in texts)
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
