"""Load sweeps of real servers, through SGLang's own serving benchmark."""
