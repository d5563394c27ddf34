"""A verifier around the toy model, and requests with every kind of sampling."""

from sglang_nebula.kv.streams import upload
from sglang_nebula.protocol.sampling import Sampling
from sglang_nebula.target.verifier import Rounds, Verifier
from sglang_nebula.worker.model import Segments
from support.toy import (
    ToyModel,
    row_of,
)

PROMPT = [1, 2, 3]
MIXED = [
    Sampling(prompt_length=len(PROMPT), seed=seed, **options)
    for seed, options in enumerate(
        [
            {},
            {"temperature": 0.7},
            {"temperature": 1.5, "top_k": 3},
            {"temperature": 1.0, "top_p": 0.7},
            {"temperature": 2.0, "min_p": 0.3},
            {"temperature": 1.0, "min_p": 1.0},
            {"temperature": 3.0, "top_k": 6, "top_p": 0.8, "min_p": 0.1},
            {"frequency_penalty": 1.5},
            {"presence_penalty": -2.0},
            {"repetition_penalty": 1.9},
            {"temperature": 1.0, "frequency_penalty": 0.5, "presence_penalty": 1.0, "repetition_penalty": 0.6},
            {"logit_bias": ((4, 2.0), (5, -100.0))},
            {"min_new_tokens": 6, "stop_tokens": (0, 9), "logit_bias": ((0, 100.0),)},
        ]
    )
]


def runs_of(result):
    return [verdict[: verdict[-1] + 1] for verdict in result.verdicts.tolist()]


class Target:
    """A verifier whose row `i` holds `texts[i]`, with the KV of all but its last token."""

    def __init__(self, table, params, depth=4, room=32):
        self.model = ToyModel(table, room * len(params), (depth + 1) * len(params), depth)
        self.model.map_slots([row_of(row, room) for row in range(len(params))])
        self.verifier, self.texts = Verifier(self.model, len(params)), [None] * len(params)
        for row, each in enumerate(params):
            self.join(row, PROMPT, each)

    def join(self, row, tokens, params):
        self.texts[row] = list(tokens)
        self.model.extend(Segments([row], [0], [len(tokens) - 1], upload(tokens[:-1], self.model.device)))
        self.verifier.assign(row, params, tokens[params.prompt_length :])

    def round(self, rows, proposals, masks=None):
        texts = [self.texts[row] for row in rows]
        rounds = Rounds(rows, list(map(len, texts)), [text[-1] for text in texts], proposals, masks or {})
        result = self.verifier.verify(rounds)
        for text, run in zip(texts, runs_of(result), strict=True):
            text += run
        return result

    def outputs(self, count):
        return [text[len(PROMPT) :][:count] for text in self.texts]
