"""Checks trained heads against the target's config, before any weights are loaded."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sglang_nebula.errors import LaunchError
from sglang_nebula.heads.format import WEIGHTS, Base, HeadError, PredictorConfig, check_base, read_config
from sglang_nebula.launch.deployment import Predictor


def plan_predictor(args: Any, config: Any, exit_layer: int | None) -> Predictor | None:
    """A target in one piece has no `exit_layer`, and can be read after any."""
    if args.nebula_length_predictor is None:
        return None
    with blaming("--nebula-length-predictor"):
        folder = Path(args.nebula_length_predictor).absolute()
        stored = read_config(folder, PredictorConfig)
        check_head(folder, stored.base, config, exit_layer or stored.base.exit_layer)
    return Predictor(folder, stored.precisions)


def check_head(folder: Path, stored: Base, config: Any, exit_layer: int) -> None:
    sizes = config.hidden_size, config.num_hidden_layers, config.vocab_size
    check_base(folder, stored, Base(config.model_path, config.hf_text_config.model_type, *sizes, exit_layer))
    if not (folder / WEIGHTS).is_file():
        raise HeadError(f"{folder} has no {WEIGHTS}")


@contextmanager
def blaming(flag: str) -> Iterator[None]:
    try:
        yield
    except HeadError as error:
        raise LaunchError(f"{flag}: {error}") from error
