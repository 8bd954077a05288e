"""The sentinel token and the failure for logits that hold NaN or infinity."""

from baton_runtime.protocol.messages import Failure

# Sampled in place of a token, from logits that hold NaN or positive infinity.
NON_FINITE_TOKEN = -3
NON_FINITE = Failure("non_finite", "the model produced NaN or infinity for this request")
