"""The one reader of users' traffic: conversations, prompts, and traces of lengths and times."""
