"""llguidance's limits on the work for one token mask, which routers and workers must agree on."""

# A worker turns to these for a grammar that exceeds llguidance's own. A row holds up to four items for each
# optional property that may come next, and these suffice for all that a schema has room for.
AMPLE_LIMITS = {"max_items_in_row": 200_000, "step_max_items": 20_000_000, "step_lexer_fuel": 4_000_000}
# A router's check has less, since a real vocabulary takes more than the 256 bytes that it tries.
CHECK_LIMITS = {name: limit // 2 for name, limit in AMPLE_LIMITS.items()}
