"""A logit processor in a module that a server can import."""

from sglang.srt.sampling.custom_logit_processor import CustomLogitProcessor


class CountsOn(CustomLogitProcessor):
    def __call__(self, logits, params):
        logits[0, 100 + len(params[0]["__req__"].output_ids)] = 1e4
        return logits
