"""How many workers each role should have. No I/O and no clock: the operator, `serve` and `simulate` share it.

history = History()  # one for each service; losing it only delays the next shrinking
decision = decide(spec, pools, reports, history, now, complete=True)
"""

from baton_operator.autoscaler.decision import Change, Decision, Limit, Pool
from baton_operator.autoscaler.history import History
from baton_operator.autoscaler.policy import decide

__all__ = ["Change", "Decision", "History", "Limit", "Pool", "decide"]
