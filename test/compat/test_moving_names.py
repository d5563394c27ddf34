"""The names that we use and that SGLang 1.0.1 moves, drops or changes. An upgrade fails here, by name."""

import inspect
import pkgutil
import re
from pathlib import Path

import pytest

import sglang_nebula

SOURCE = Path(sglang_nebula.__file__).parent
# Under `sglang.srt`, each with its parameters if they are to change.
NAMES = {
    "managers.schedule_policy:AddReqResult": None,
    "managers.schedule_policy:CLIP_MAX_NEW_TOKENS": None,
    "managers.schedule_policy:PrefillAdder.preempt_to_schedule": None,
    "managers.schedule_policy:PrefillAdder._select_prefill_admission": None,
    "managers.schedule_batch:FINISH_LENGTH": None,
    "utils.hf_transformers_utils:get_tokenizer": None,
    "utils.common:set_prometheus_multiproc_dir": None,  # which makes `prometheus_multiproc_dir`, beside itself
    "utils.auth:auth_level": None,
    "sampling.sampling_batch_info:SamplingBatchInfo.from_schedule_batch": None,
    "model_executor.runner.decode_cuda_graph_runner:DecodeCudaGraphRunner.get_spec_info": "self num_tokens",
    "managers.tokenizer_manager:TokenizerManager._validate_one_request": "self obj input_ids",
    "managers.schedule_batch:ScheduleBatch.init_new": (
        "reqs req_to_token_pool token_to_kv_pool_allocator tree_cache model_config enable_overlap spec_algorithm "
        "chunked_req dllm_config"
    ),
    "model_executor.forward_batch_info:ForwardBatch.init_new": (
        "batch model_runner capture_hidden_mode return_hidden_states_before_norm extend_position_info "
        "spec_mrope_positions kv_loc_plan write_cols"
    ),
}


@pytest.mark.parametrize("name", NAMES)
def test_sglang_still_has(name):
    found = pkgutil.resolve_name(f"sglang.srt.{name}")
    assert NAMES[name] is None or list(inspect.signature(found).parameters) == NAMES[name].split()


@pytest.mark.parametrize("name", NAMES)
def test_only_the_compat_folder_takes_from_sglang(name):
    word = re.split("[.:]", name)[-1].removeprefix("set_")
    use = rf"from sglang\.srt.* import .*\b{word}\b|[.\"]{word}\b|def {word}\b"
    assert {path.parent for path in SOURCE.rglob("*.py") if re.search(use, path.read_text())} == {SOURCE / "compat"}
