"""The package as users install it, running `sgl.Engine` away from the checkout."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from support.models import assert_target_chose
from support.server import user_environment

PROMPT = "Once upon a time"
PROGRAM = """
import json, sys
import sglang as sgl

if __name__ == "__main__":
    engine = sgl.Engine(**json.loads(sys.argv[1]))
    replies = engine.generate(*json.loads(sys.argv[2]))
    status = engine.get_server_info()["internal_states"][0]["nebula"]
    refusal = ""
    for call in (lambda: engine.collective_rpc("flush_cache"), lambda: engine.save_sharded_model(path="out")):
        try:
            call()
        except Exception as error:
            refusal += str(error)
    engine.shutdown()
    files = [sys.modules[name].__file__ for name in ("sglang_nebula", "sgl_kernel_nebula")]
    with open("result.json", "w") as result:
        json.dump({"replies": replies, "status": status, "files": files, "refusal": refusal}, result)
"""


def uv(*arguments):
    offline = ["--offline", "--no-cache", "--no-build-isolation", "--python", sys.executable]
    subprocess.run([sys.executable, "-m", "uv", *map(str, arguments), *offline], check=True)


@pytest.fixture(scope="module")
def from_wheel(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("wheel")
    uv("build", "--wheel", "--out-dir", directory, request.config.rootpath)
    uv("pip", "install", "--no-deps", "--target", directory / "site", *directory.glob("*.whl"))
    return directory / "site"


@pytest.fixture(scope="module")
def result(models, from_wheel, tmp_path_factory):
    """Depth 2, selective speculation, full restores, no prefix cache, and a draft that is always wrong."""
    flags = {
        "spec_mode": "nebula",
        "model_path": models.llama,
        "speculative_draft_model_path": models.llama_always_wrong,
        "speculative_num_steps": 2,
        "nebula_depth": "fixed",
        "nebula_selective": "on",
        "nebula_kv_restore": "full",
        "disable_radix_cache": True,
        "grammar_backend": "llguidance",
    }
    options = [{"temperature": 0}, {"temperature": 1.0, "sampling_seed": 0}, {"temperature": 0, "regex": "[a-z]{9}!"}]
    options[0]["skip_special_tokens"] = 0  # nothing checks the types of an engine's arguments
    work = [[PROMPT] * 3, [each | {"max_new_tokens": 24} for each in options]]
    directory = tmp_path_factory.mktemp("engine")
    (directory / "program.py").write_text(PROGRAM)
    command = [sys.executable, "program.py", json.dumps(flags), json.dumps(work)]
    subprocess.run(command, cwd=directory, env=user_environment(PYTHONPATH=str(from_wheel)), check=True)
    return json.loads((directory / "result.json").read_text())


def test_the_wheel_is_what_ran(result, from_wheel):
    assert all(Path(file).is_relative_to(from_wheel) for file in result["files"])


def test_a_git_url_installs_both_packages_and_the_entry_points(request, tmp_path):
    root = request.config.rootpath
    uv("pip", "install", "--no-deps", "--target", tmp_path, f"git+{root.as_uri()}")
    listing = ["git", "ls-tree", "-r", "--name-only", "HEAD", "python", "sgl-kernel-nebula"]
    committed = [path.split("/", 1)[1] for path in subprocess.check_output(listing, cwd=root, text=True).split()]
    assert committed
    assert [path for path in committed if not (tmp_path / path).exists()] == []
    (entry_points,) = tmp_path.glob("*.dist-info/entry_points.txt")
    assert all(f"[sglang.srt.{group}]" in entry_points.read_text() for group in ("plugins", "platforms"))


def test_an_always_wrong_draft_reports_no_acceptance_and_changes_no_answer(models, result):
    greedy, seeded, constrained = result["replies"]
    assert (greedy["meta_info"]["spec_accept_rate"], greedy["meta_info"]["spec_verify_ct"]) == (0, 23)
    assert_target_chose(models.llama, PROMPT, greedy["output_ids"])
    assert_target_chose(models.llama, PROMPT, seeded["output_ids"], temperature=1.0, seed=0)
    assert (len(constrained["text"]), constrained["text"][-1]) == (10, "!")


def test_full_restore_moves_every_context_in_every_round(result):
    token_bytes = 2 * 2 * 2 * 16 * 4
    assert result["status"]["kv"]["restored_bytes"] > 2 * sum(range(4, 4 + 23)) * token_bytes


def test_the_engine_refuses_what_the_server_refuses(result):
    assert "flush_cache is not supported" in result["refusal"]
    assert "save_sharded_model is not supported" in result["refusal"]
