class TrainingError(ValueError):
    pass
