"""How many of NGRAM's drafts a real model accepts when it edits text, and what that gains on a CPU.

Usage: python -m benchmarks.speculation [MODEL]
"""

import argparse
import time

import transformers

from baton_runtime.protocol.messages import SamplingParams
from tests.support.models.checkpoints import SMOLLM
from tests.support.runners.in_process import generate, load_runner
from tests.support.runners.speculation import with_depths

LETTER = """Dear Ms. Alvarez, thank you for you're letter of 3 March. We have recieved the two boxes of \
glass jars that you sent, but the lids was missing from one of them. Could you send twelve more lids \
before the end of the month? We plan to open the new shop on 2 April, and we would like to have all the \
shelfs full by then."""
NOTICE = """The library will be closed on Monday for repairs to the roof. Books that are due on Monday \
may be returned on the next day without a fine. The reading group, which usually meets on Monday \
evening, will meet in the town hall instead. We are sorry for any trouble that this causes."""
CODE = """def mean_length(words):
    total = 0
    for w in words:
        total += len(w)
    if not words:
        return 0
    return total / len(words)"""
TASKS = {
    "fix spelling": f"Correct the spelling in this letter, and write it out again:\n\n{LETTER}",
    "replace a word": f"Rewrite this notice with Friday in place of Monday:\n\n{NOTICE}",
    "rename a variable": f"Rename the variable w to word in this function:\n\n```python\n{CODE}\n```",
    "no editing: a story": "Write a short story about a lighthouse keeper.",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=SMOLLM)
    flags = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(flags.model)
    runner = load_runner(flags.model, speculative_algorithm="NGRAM", max_total_tokens=2048)
    params = SamplingParams(96, stop_token_ids=(tokenizer.eos_token_id,))
    generate(runner, [[1] * 8], SamplingParams(8), with_depths(runner.limits))  # warms up
    for name, task in TASKS.items():
        chat = [{"role": "user", "content": task}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        fixed, seconds, outputs = with_depths(runner.limits, 4), [], []
        for scheduler in (with_depths(runner.limits, 0), fixed):
            began = time.process_time()
            outputs += generate(runner, [prompt], params, scheduler)
            seconds.append(time.process_time() - began)
        print(
            f"{name}: {len(outputs[1])} tokens, "
            f"{1 + fixed.speculation.accepted_draft_tokens / len(fixed.speculation.draft_length.runs):.2f} "
            f"a step with 4 drafts, {'equal' if outputs[0] == outputs[1] else 'UNEQUAL'} outputs; "
            f"{seconds[1]:.1f} s of CPU time, and {seconds[0]:.1f} without drafts",
            flush=True,
        )


if __name__ == "__main__":
    main()
