"""Integer types whose ranges msgspec checks, for model configs and tuning tables."""

from typing import Annotated

from msgspec import Meta

Size = Annotated[int, Meta(gt=0)]
NonNegative = Annotated[int, Meta(ge=0)]
