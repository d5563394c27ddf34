"""What changes the model on all targets at once: LoRA adapters, weight updates, and released memory."""

import base64
import json
import os
import pickle
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.torch import load_file

from sglang_nebula.tools.sweep.servers import free_port
from support import adapter_log
from support.families import with_adapter
from support.models import assert_target_chose, load_reference, small_prompt
from support.server import concurrently, launch, request, started, wait_for

PROMPT = small_prompt(80)
TRAINER = """
import sys, time, torch
from safetensors.torch import load_file
from sglang.srt.utils import init_custom_process_group
group = init_custom_process_group("gloo", f"tcp://127.0.0.1:{sys.argv[2]}", world_size=3, rank=0, group_name="trainer")
torch.distributed.broadcast(load_file(sys.argv[1] + "/model.safetensors")["lm_head.weight"], 0, group)
time.sleep(600)  # until the targets have read it
"""


def flags_for(models):
    return [
        *("--spec-mode", "nebula", "--model-path", models.small, "--speculative-draft-model-path", models.small_draft),
        *("--dp-size", 2, "--nebula-depth", "fixed"),
    ]


def targets(server):
    return {each["id"]: each for each in server.status()["workers"] if each["role"] == "target"}


def restart(server, name, until="ready"):
    before = targets(server)[name]
    os.kill(before["pid"], signal.SIGKILL)
    wait_for(lambda: (now := targets(server)[name])["restarts"] > before["restarts"] and now["state"] == until)


def succeed(server, route, **body):
    reply = server.post(route, body)
    assert reply.status_code == 200, reply.text


def check_every_target(server, model, fields=None):
    """With a prompt whose KV the caches may have from before."""
    began = time.monotonic()
    replies = concurrently(lambda _: server.generate(PROMPT, 150, fields, ignore_eos=True), range(6))
    for output in {tuple(each["output_ids"]) for each in replies}:
        assert_target_chose(model, PROMPT, list(output))
    ready = {name for name, each in targets(server).items() if each["state"] == "ready"}
    events = server.get(f"/nebula/trace?seconds={time.monotonic() - began}").json()["traceEvents"]
    assert all(name in json.dumps(events) for name in ready)
    return replies[0]


def by_value(tensors):
    return [base64.b64encode(pickle.dumps(tensors)).decode()]


class TestAdapters:
    @pytest.fixture(scope="class")
    def adapters(self, models, tmp_path_factory):
        """By name, each one's folder and the model that it makes of the base."""
        folders = {name: tmp_path_factory.mktemp("adapters") / name for name in "abcd"}
        return {name: (path, with_adapter(models.small, path, ord(name))) for name, path in folders.items()}

    @pytest.fixture(scope="class")
    def server(self, models, adapters):
        paths = "--lora-paths", *(f"{name}={adapters[name][0]}" for name in "ab")
        moves = "--nebula-lease-rounds", 3, "--max-loras-per-batch", 3, "--forward-hooks", adapter_log.HOOKS
        with launch(*flags_for(models), *paths, *moves) as server:
            yield server

    def check_together(self, server, models, adapters, names, new_tokens=100):
        reply = server.post(
            "/generate", request([PROMPT] * len(names), new_tokens, {"lora_path": names}, ignore_eos=True)
        )
        assert reply.status_code == 200, reply.text
        outputs = [each["output_ids"] for each in reply.json()]
        for name, output in zip(names, outputs, strict=True):
            assert_target_chose(adapters[name][1] if name else models.small, PROMPT, output)
        assert len(set(map(tuple, outputs))) == len(set(names))

    def test_two_adapters_and_the_base_share_batches_and_move(self, server, models, adapters):
        self.check_together(server, models, adapters, ["a", "b", None] * 3)
        status = server.status()
        assert min(status["kv"]["migrations"], status["kv"]["restored_bytes"], status["scheduler"]["accepted"]) > 0
        # Placement keeps the adapters apart where it can. Here it cannot, once the other target has handed over.
        with ThreadPoolExecutor(1) as thread:
            running = thread.submit(self.check_together, server, models, adapters, ["a", "b", None] * 3, 400)
            wait_for(lambda: server.status()["requests"]["active"] == 9)
            assert server.delete("/nebula/workers/target-1").status_code == 202
            running.result()
        assert "verified with 3 adapters" in server.log()
        assert server.post("/nebula/workers", {"role": "target"}).status_code == 202
        wait_for(lambda: [each["state"] for each in targets(server).values()] == ["ready"] * 2)

    def test_adapters_are_loaded_and_unloaded_on_all_targets_and_on_restarted_ones(self, server, models, adapters):
        succeed(server, "/load_lora_adapter", lora_name="c", lora_path=str(adapters["c"][0]))
        config = json.loads((adapters["d"][0] / "adapter_config.json").read_text())
        tensors = by_value(load_file(adapters["d"][0] / "adapter_model.safetensors"))
        succeed(
            server,
            "/load_lora_adapter_from_tensors",
            lora_name="d",
            config_dict=config,
            serialized_named_tensors=tensors,
        )
        self.check_together(server, models, adapters, ["a", "b", "c", "d", None] * 2)  # more than a batch can have
        succeed(server, "/unload_lora_adapter", lora_name="a")
        for name in targets(server):
            restart(server, name)
        check_every_target(server, adapters["d"][1], {"lora_path": "d"})
        succeed(server, "/load_lora_adapter", lora_name="a", lora_path=str(adapters["c"][0]))  # the name is free again
        check_every_target(server, adapters["c"][1], {"lora_path": "a"})
        assert [each["restarts"] for each in targets(server).values()] == [1, 1]

    def test_an_adapter_that_cannot_be_read_is_refused_and_harms_nothing(self, server, models, tmp_path):
        reply = server.post("/load_lora_adapter", {"lora_name": "x", "lora_path": str(tmp_path)})
        assert (reply.status_code, "adapter_config.json" in reply.text) == (400, True), reply.text
        check_every_target(server, models.small)


class TestWeights:
    @pytest.fixture(scope="class")
    def server(self, models):
        with launch(*flags_for(models)) as server:
            yield server

    @pytest.fixture(scope="class")
    def other(self, models, tmp_path_factory):
        """A model of the same shape, whose KV differs too."""
        return with_adapter(models.small, tmp_path_factory.mktemp("weights") / "other", 0)

    def send_weights(self, server, model):
        succeed(server, "/begin_weight_update")
        tensors = by_value([(name, each.data) for name, each in load_reference(model).named_parameters()])
        succeed(server, "/update_weights_from_tensor", serialized_named_tensors=tensors, flush_cache=False)
        succeed(server, "/end_weight_update")

    def test_an_update_from_disk_changes_the_answers_of_every_target_even_a_later_one(self, server, models, other):
        before = check_every_target(server, models.small)
        succeed(server, "/update_weights_from_disk", model_path=other, weight_version="second")
        after = check_every_target(server, other)
        assert (after["output_ids"] != before["output_ids"], after["meta_info"]["weight_version"]) == (True, "second")
        restart(server, "target-0")
        check_every_target(server, other)
        assert server.post("/update_weights_from_disk", {"model_path": "/no/such"}).status_code == 400
        check_every_target(server, other)

    def test_a_target_that_has_missed_weights_from_memory_waits_for_the_next_update(self, server, models, other):
        self.send_weights(server, models.small)
        check_every_target(server, models.small)
        restart(server, "target-1", until="updating")
        check_every_target(server, models.small)
        assert targets(server)["target-1"]["state"] == "updating"
        self.send_weights(server, models.small)
        wait_for(lambda: targets(server)["target-1"]["state"] == "ready")
        check_every_target(server, models.small)

    def test_a_trainer_broadcasts_to_the_ranks_of_all_targets(self, server, models, tmp_path):
        succeed(server, "/update_weights_from_disk", model_path=models.small)
        group = {"master_address": "127.0.0.1", "master_port": free_port(), "rank_offset": 1, "backend": "gloo"}
        reply = server.post("/init_weights_update_group", group | {"world_size": 2})
        assert "1 ranks for each of the 2 targets" in reply.text
        (trainer := tmp_path / "trainer.py").write_text(TRAINER)
        with started(trainer, models.small_draft, group["master_port"], GLOO_SOCKET_IFNAME="lo"):
            succeed(server, "/init_weights_update_group", **group, world_size=3, group_name="trainer")
            succeed(server, "/begin_weight_update")
            head = {"names": ["lm_head.weight"], "dtypes": ["float32"], "shapes": [[320, 64]]}
            succeed(server, "/update_weights_from_distributed", **head, group_name="trainer")
            succeed(server, "/end_weight_update")
        check_every_target(server, models.small_draft)

    def test_requests_wait_while_memory_is_released_and_go_on_with_the_new_weights(self, server, models, other):
        succeed(server, "/update_weights_from_disk", model_path=models.small)
        with ThreadPoolExecutor(1) as thread:
            running = thread.submit(server.generate, PROMPT, 2000, ignore_eos=True)
            wait_for(lambda: server.status()["kv"]["host_tokens_in_use"])
            for _ in range(2):
                succeed(server, "/release_memory_occupation")
            restart(server, "target-0")
            assert (server.status()["requests"], running.done()) == ({"active": 0, "queued": 1}, False)
            succeed(server, "/resume_memory_occupation", tags=["weights"])
            assert server.status()["requests"]["queued"] == 1
            succeed(server, "/resume_memory_occupation")
            assert_target_chose(models.small, PROMPT, running.result()["output_ids"])
        check_every_target(server, models.small)

    def test_requests_that_are_paused_for_an_update_find_no_stale_kv(self, server, models, other):
        with ThreadPoolExecutor(1) as thread:
            running = thread.submit(server.generate, PROMPT, 2000, ignore_eos=True)
            wait_for(lambda: server.status()["kv"]["host_tokens_in_use"])
            succeed(server, "/pause_generation", mode="retract")
            succeed(server, "/update_weights_from_disk", model_path=other, weight_version="last", flush_cache=False)
            succeed(server, "/continue_generation")
            reply = running.result()
        output, start = reply["output_ids"], reply["meta_info"]["weight_versions"][-1]["start"]
        assert_target_chose(other, PROMPT + output[:start], output[start:])
