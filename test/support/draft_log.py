"""A forward hook that notes every chain that a target verifies, in SGLang's own server or in ours."""

import json
from itertools import groupby


def note_chains(config):
    def hook(model, inputs, output):
        tokens, positions, batch = inputs[:3]
        mode, is_target = batch.forward_mode, len(getattr(model, "layers", ())) > 1
        if is_target and (mode.is_decode() or mode.is_target_verify()):
            rows = batch.req_pool_indices.repeat_interleave(len(tokens) // len(batch.req_pool_indices))
            by_row = groupby(zip(rows.tolist(), positions.tolist(), tokens.tolist(), strict=True), lambda each: each[0])
            chains = [[each[1:] for each in members] for _, members in by_row]
            with open(config["path"], "a") as log:
                log.write("".join(json.dumps([each[0][0], [token for _, token in each]]) + "\n" for each in chains))

    return hook


class DraftLog:
    def __init__(self, path):
        hook = {"target_modules": ["model"], "hook_factory": f"{__name__}:note_chains", "config": {"path": str(path)}}
        self._path, self.flags = path, ("--forward-hooks", json.dumps([hook]))

    def of(self, work):
        """The position of each chain that `work` has verified, and its tokens. A plain step has only one."""
        self._path.write_text("")
        work()
        return [json.loads(line) for line in self._path.read_text().splitlines()]
