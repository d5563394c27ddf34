"""The passes that a GPU's stages would run, through SGLang's own graph runner and attention backends, on a CPU."""

import os
import subprocess
import sys

import pytest
import torch

from sglang_nebula.cluster.sites import new_meeting_place

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU runs the real thing in test_on_gpu")


def test_two_stages_with_tied_embeddings_pass_hidden_states_between_their_graphs(models, pytestconfig):
    place, environment = new_meeting_place(), os.environ | {"PYTHONPATH": str(pytestconfig.rootpath / "test")}
    command = [sys.executable, "-m", "support.graph_stage", models.deep]
    stages = [subprocess.Popen([*command, str(rank), str(place)], pass_fds=[place], env=environment) for rank in (0, 1)]
    try:
        assert [stage.wait(200) for stage in reversed(stages)] == [0, 0]
    finally:
        os.close(place)
        for stage in stages:
            stage.kill()
