"""The fallback: transformers' own code for a decoder that Baton has no family for, over Baton's KV cache.

Importing transformers takes seconds, so this package is imported only for a model that needs it.
"""

import sys

# With the package `kernels`, transformers fetches code from the Hub and runs it. Importing some families is
# enough for that, whatever USE_HUB_KERNELS says. So transformers is made to find no such package.
if "transformers" not in sys.modules:
    sys.modules["kernels"] = None  # type: ignore[assignment]
