"""Where KV lives and how it moves. Needs only torch and triton, so it can be checked on any GPU host."""
