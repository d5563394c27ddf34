"""Everything that release 0.1.0 offered its users is still there. The serving tests check a live server."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from support import released as interface
from support.released import assert_kept, differences, key_paths, released

COMMANDS = list(released("json_output"))


def test_flags_and_engine_arguments_keep_their_defaults_and_choices():
    result = subprocess.run([sys.executable, "-P", interface.__file__], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    found = json.loads(result.stdout.splitlines()[-1])
    assert_kept(released("flags"), found["flags"])
    assert_kept(released("engine"), found["engine"])


def test_subcommands_keep_their_options():
    assert_kept(released("subcommands"), interface.read_subcommands())


@pytest.mark.parametrize("command", [each for each in COMMANDS if "{models}" not in each])
def test_json_output_keeps_its_keys(command):
    assert_kept(released("json_output")[command], interface.read_json_output(command))


@pytest.mark.long
@pytest.mark.parametrize("command", [each for each in COMMANDS if "{models}" in each])
def test_json_output_about_a_model_keeps_its_keys(command, models, tmp_path):
    from support.training import write_questions

    write_questions(tmp_path / "questions.jsonl")
    found = interface.read_json_output(command, models=Path(models.small).parent, folder=tmp_path)
    assert_kept(released("json_output")[command], found)


def test_calls_to_the_kernels_keep_working():
    old, new = released("kernels"), interface.read_kernels()
    assert_kept(old, new)
    for function, parameters in old.items():
        required = [name for name, each in new[function].items() if name not in parameters and "default" not in each]
        assert not required, f"{function} has new parameters with no default"


def test_only_additions_pass_the_comparison():
    old = {"--flag": {"default": "1", "choices": ["a", "b"]}}
    assert not differences(old, {"--flag": {"default": "1", "choices": ["c", "b", "a"]}, "--new": {}})
    assert differences(old, {}) == ["/--flag is gone"]
    assert len(differences(old, {"--flag": {"default": "2", "choices": ["a"]}})) == 2
    assert key_paths({"workers": [{"id": 0}], "kv": None}) == ["kv", "workers", "workers[].id"]
