"""SGLang's serving benchmark, with requests from our reader. It also notes how many rounds the replies took.

python -m sglang_nebula.tools.sweep.compat FOLDER FLAGS...
"""

import json
import sys
from pathlib import Path
from typing import Any

import msgspec
from sglang.benchmark import serving
from sglang.benchmark.datasets import DatasetRow

from sglang_nebula.tools.dataset.records import DatasetError, Record
from sglang_nebula.tools.sweep.points import DEFAULT_NEW_TOKENS, RECORDS, TOKENS_A_ROUND


def _rows(records: list[Record], args: Any, tokenizer: Any) -> list[DatasetRow]:
    rows: list[DatasetRow] = []
    for record in records:
        ids = record.prompt_ids(tokenizer)
        new_tokens = args.sharegpt_output_len or record.reply_tokens(tokenizer, DEFAULT_NEW_TOKENS)
        if args.sharegpt_context_len and len(ids) + new_tokens > args.sharegpt_context_len:
            print(f"Left out {record.place}, which is longer than --sharegpt-context-len")
            continue
        # The server adds its own first token to a text.
        prompt = ids if record.trace else record.prompt(tokenizer).removeprefix(tokenizer.bos_token or "")
        rows.append(DatasetRow(prompt, len(ids), new_tokens))
        if len(rows) == args.num_prompts:
            break
    return rows


def main() -> None:
    folder, calculate_metrics = Path(sys.argv.pop(1)), serving.calculate_metrics

    def noting_rounds(**given: Any) -> Any:
        replies = [each for each in given["outputs"] if each.spec_accept_length]
        if rounds := sum(each.output_len / each.spec_accept_length for each in replies):
            # The prefill gives the first token.
            (folder / TOKENS_A_ROUND).write_text(json.dumps(sum(each.output_len - 1 for each in replies) / rounds))
        return calculate_metrics(**given)

    if (folder / RECORDS).exists():
        records = msgspec.json.decode((folder / RECORDS).read_bytes(), type=list[Record])
        serving.get_dataset = lambda args, tokenizer, model: _rows(records, args, tokenizer)
    serving.calculate_metrics = noting_rounds
    try:
        serving.cli_main()
    except DatasetError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
