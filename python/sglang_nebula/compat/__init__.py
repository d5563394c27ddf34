"""Every use of SGLang's own names, and the CPU platform."""
