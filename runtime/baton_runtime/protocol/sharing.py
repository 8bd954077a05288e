"""The rules of fair sharing that both routers and workers apply."""

INTERACTIVE_SECONDS = 60.0  # after an interactive request, another is expected for so long
# The default tenant's clients are not one team. So one of its starts in so many ignores their `priority`.
STARTS_PER_PASSED_TURN = 8
