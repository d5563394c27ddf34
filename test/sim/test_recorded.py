"""Simulations of a dataset's own lengths, prefixes and times."""

import json

import pytest

from sglang_nebula.profiles.format import load_profile
from sglang_nebula.tools.cli.main import main
from sglang_nebula.tools.dataset.files import read_dataset
from sglang_nebula.tools.sim.recorded import recorded_jobs
from sglang_nebula.tools.sim.scenario import Layout, Scenario
from sglang_nebula.tools.sim.simulate import simulate
from sglang_nebula.tools.sim.workload import Workload
from support.models import smol, tokenizer

POLICIES = ["pooled", "colocated", "plain", "pipelined", "spexis"]


@pytest.fixture
def write(tmp_path):
    def write(records):
        (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, records)))
        return tmp_path / "data.jsonl"

    return write


def trace(is_shared):
    return [
        {
            **{"timestamp": 2000 * index, "input_length": 2100 + index, "output_length": 3 + index},
            "hash_ids": [block + 10 * index * (not is_shared) for block in range(4)],
        }
        for index in range(16)
    ]


def run(capsys, *options):
    main(["simulate", *map(str, options), "--json"])
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("policy", POLICIES)
def test_requests_come_with_the_files_lengths_at_its_times(write, policy):
    jobs, rate = recorded_jobs(read_dataset(write(trace(True)[::-1])), tokenizer, 99, 128, None, 0)
    workload = Workload(requests=16, recorded=jobs, rate=rate, prompt_tokens=2108, new_tokens=10)
    lives = simulate(Scenario(load_profile("rtx4090-qwen3"), Layout(policy=policy), workload))[1].lives
    found = sorted((round(each.arrived_at, 6), each.job.prompt_tokens, each.tokens) for each in lives)
    assert found == [(2 * index, 2100 + index, 3 + index) for index in range(16)]


@pytest.mark.parametrize("policy", POLICIES)
def test_a_shared_prefix_is_not_prefilled_again(capsys, write, policy):
    shared, apart = (run(capsys, "--policy", policy, "--dataset", write(trace(each))) for each in (True, False))
    assert shared["time_to_first_token_ms"] < 0.4 * apart["time_to_first_token_ms"]


def test_text_is_measured_under_the_chat_template(capsys, write):
    system = {"role": "system", "content": "Answer in verse. " * 50}
    chats = [[system, {"role": "user", "content": each}] for each in ("One?", "Two, please?")]
    path = write({"messages": [*each, {"role": "assistant", "content": "one two three"}]} for each in chats)
    jobs, _ = recorded_jobs(read_dataset(path), tokenizer, 99, 128, None, 0)
    ids = tokenizer().apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    common = next(at for at, (ours, theirs) in enumerate(zip(*ids, strict=False)) if ours != theirs)
    found = sorted((job.prompt_tokens, job.new_tokens, job.prefix[0].tokens) for job in jobs)
    assert found == [(len(each), 3, common) for each in ids]
    main(["plan", "--devices", "1", "--dataset", str(path), "--tokenizer", smol("135M")])
    assert ", 3 new tokens" in capsys.readouterr().out


@pytest.mark.parametrize("policy", POLICIES)
def test_lengths_can_be_spread_under_every_policy(policy):
    workload = Workload(requests=24, new_tokens=16, length_spread=0.7)
    lives = simulate(Scenario(load_profile("rtx4090-qwen3"), Layout(policy=policy), workload))[1].lives
    assert sorted(each.tokens for each in lives) == sorted(
        job.new_tokens for job, _ in zip(workload.jobs(), lives, strict=False)
    )
    assert len({each.tokens for each in lives}) > 8
