"""The rules in generation_config.json that apply to every answer, beyond the sampling defaults."""

from collections.abc import Collection
from contextlib import suppress
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from baton_runtime.options import ConfigurationError

Token = Annotated[int, Meta(ge=0)]

# Keys that change transformers' answer and that Baton has nothing for, with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(["num_beams", "guidance_scale", "encoder_repetition_penalty"], (1,)),
    **dict.fromkeys(["no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "penalty_alpha"], (0,)),
    **dict.fromkeys(["begin_suppress_tokens", "sequence_bias", "force_words_ids", "constraints"], ([], {})),
    **dict.fromkeys(["forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty"], ()),
    **dict.fromkeys(["watermarking_config", "dola_layers"], ()),
    "min_length": (0, 1),  # it counts the prompt
    "token_healing": (False,),
}
_UNSUPPORTED_IN_SAMPLING = {"typical_p": (1,), "epsilon_cutoff": (0,), "eta_cutoff": (0,), "top_h": ()}


class GenerationRules(Struct, frozen=True):
    suppress_tokens: list[Token] | None = None
    bad_words_ids: list[Annotated[list[Token], Meta(max_length=1)]] | None = None
    min_new_tokens: Annotated[int, Meta(ge=0)] | None = None
    stop_strings: str | list[str] | None = None

    def banned(self, eos: Collection[int]) -> set[int]:
        """transformers takes no end token for a bad word."""
        bad = {token for word in self.bad_words_ids or () for token in word if token not in eos}
        return bad.union(self.suppress_tokens or ())


def read_rules(config: dict[str, Any]) -> GenerationRules:
    """Without the keys whose values cannot be followed, which `check_generation_config` refuses."""
    usable = {}
    for key in GenerationRules.__struct_fields__:
        with suppress(msgspec.ValidationError):
            usable[key] = getattr(msgspec.convert({key: config.get(key)}, GenerationRules), key)
    return GenerationRules(**usable)


def check_generation_config(config: dict[str, Any]) -> None:
    followed = {key: (value,) for key, value in msgspec.structs.asdict(read_rules(config)).items()}
    sampling = {} if config.get("do_sample") is False else _UNSUPPORTED_IN_SAMPLING
    for key, taken in {**_UNSUPPORTED, **sampling, **followed}.items():
        if config.get(key) not in (None, *taken):
            value = msgspec.json.encode(config[key]).decode()[:80]
            raise ConfigurationError(
                f"generation_config.json sets `{key}` to {value}, which is not supported; "
                "serve a copy of the model without that key"
            )
