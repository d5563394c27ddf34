"""The passes that a GPU's stages would run, through SGLang's own graph runner and attention backends, on a CPU."""

import pytest
import torch

from support.server import started

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU runs the real thing in test_on_gpu")


def test_two_stages_with_tied_embeddings_pass_hidden_states_between_their_graphs(models, tmp_path):
    (place := tmp_path / "meeting place").touch()
    with (
        started("support.graph_stage", models.deep, 0, place) as (first, _),
        started("support.graph_stage", models.deep, 1, place) as (last, _),
    ):
        assert (last.wait(200), first.wait(200)) == (0, 0)
