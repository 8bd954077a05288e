"""Error codes for a container that exited without writing one.

Workers of the first release write only a message, and they stay on their image through `helm upgrade`.
`_FIRST_RELEASE_ERRORS` matches that release's wording, which can no longer change. Never add to it: raise a
subclass of `ConfigurationError` in the runtime.

`_OUT_OF_MEMORY` applies to any crash without a code, in any release.
"""

import re
from collections.abc import Sequence

from baton_runtime.options import ErrorLine

# The first that matches counts.
_FIRST_RELEASE_ERRORS = {
    "unsupported_model": r"unsupported model|model '.*' has no (tokenizer\.json|\S+; only safetensors)",
    "model_download_failed": r"model '.*' could not be downloaded",
    "model_gated": r"model '.*' is gated",
    "model_not_found": r"model '.*' (was not found|has no (adapter_)?config\.json)",
    "out_of_memory": r"out of memory",
}
# The last line of a traceback.
_OUT_OF_MEMORY = r"torch\.\S*OutOfMemoryError|MemoryError|.*can't allocate memory"


def read_uncoded_exit(lines: Sequence[str], misconfigured: bool) -> ErrorLine:
    """From the last lines of its log. The code is empty if nothing matches."""
    last = lines[-1] if lines else ""
    if not misconfigured:
        return ErrorLine("out_of_memory" if re.match(_OUT_OF_MEMORY, last) else "", last)
    errors = [line.removeprefix("error: ") for line in lines if line.startswith("error: ")]
    message = errors[-1] if errors else last
    cause = re.sub(r"^(rank \d+: )?(adapter '\S+': )?", "", message)
    codes = (code for code, pattern in _FIRST_RELEASE_ERRORS.items() if re.match(pattern, cause))
    return ErrorLine(next(codes, ""), message)
