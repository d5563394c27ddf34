"""The pipeline's uses of SGLang: a Scheduler with no model, and the stages' model runners."""
