"""A worker process, on SGLang's ModelRunner."""
