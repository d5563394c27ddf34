"""`sglang-nebula train`, in this process, on made-up prompts."""

import contextlib
import io
import json
import random
import string

from sglang_nebula.tools.cli.main import main
from sglang_nebula.tools.dataset.records import Record, Turn


def questions(count):
    rng = random.Random(0)
    return ["".join(rng.choices(string.ascii_letters + " é", k=rng.randint(3, 12))).strip() for _ in range(count)]


def prompts_for(teacher, count):
    return [Record(place="", turns=(Turn("user", each),)).prompt_ids(teacher.tokenizer) for each in questions(count)]


def write_questions(path, count=84):
    path.write_text("".join(json.dumps({"turns": [each]}) + "\n" for each in questions(count)))
    return path


def train(head, model, data, output, *options):
    """Returns the report."""
    arguments = ["train", head, "--model-path", model, "--data", data, "--output", output, "--max-new-tokens", 48]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        main([*map(str, arguments), *map(str, options), "--json"])
    return json.loads(printed.getvalue())
