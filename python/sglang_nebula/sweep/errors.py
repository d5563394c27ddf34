class SweepError(ValueError):
    pass
