"""What a pipeline settles to when it always has the same number of requests. The formulas are from Spexis."""


def beats_per_token(stages: int, accuracy: float) -> float:
    """A right guess costs a request one beat. After a wrong one it waits for the last stage."""
    return stages - accuracy * (stages - 1)


def step_size(requests: float, stages: int, share: float) -> float:
    """The rows of a step, when `share` of them have their guesses dropped. At 1 it is a plain micro-batch."""
    return requests / (1 + share * (stages - 1))


def effective_batch(requests: float, stages: int, accuracy: float, share: float = 0.0) -> float:
    """The tokens that a step adds. `accuracy` is of the guesses that are kept."""
    return step_size(requests, stages, share) * (share + (1 - share) / beats_per_token(stages, accuracy))


def share_of_rows(dropped: float, stages: int, accuracy: float) -> float:
    """The `share` that drops `dropped` of the guesses that count. The rest of a step follows wrong ones."""
    return dropped / (dropped + (1 - dropped) * beats_per_token(stages, accuracy))
