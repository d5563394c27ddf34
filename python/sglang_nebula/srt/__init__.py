"""All that imports SGLang, by the process that it runs in: launcher, coordinator and model runner."""
