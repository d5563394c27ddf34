"""A forward hook, for `--forward-hooks`, that logs how many adapters each verification has. The base counts as one."""

import json

HOOKS = json.dumps([{"name": "adapters", "target_modules": ["model"], "hook_factory": f"{__name__}:make_hook"}])


def make_hook(config):
    def log(module, inputs, output):
        if (batch := inputs[2]).forward_mode.is_target_verify():
            print(f"verified with {len(set(batch.lora_ids))} adapters", flush=True)

    return log
