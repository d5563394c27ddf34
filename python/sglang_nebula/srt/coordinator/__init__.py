"""SGLang's Scheduler without a model, around the core."""
