"""Expansion of a prompt's image placeholders into image tokens."""

from collections.abc import Callable
from hashlib import sha256

from baton_runtime.api.bodies import ImageInput
from baton_runtime.api.chat.conversation import ChatMessage, image_inputs_in
from baton_runtime.api.endpoint import ServedModel
from baton_runtime.api.errors import invalid
from baton_runtime.api.images import files, scaling
from baton_runtime.api.model import too_long
from baton_runtime.protocol.images import Image, ImageRules

# Of one request: as it sent them, which bounds the work, and as scaled, which must fit in one message.
MAX_SENT_PIXELS = 144_000_000
MAX_SCALED_PIXELS = 48_000_000
MAX_COPIED_PIXELS = 192_000_000  # each choice takes its own copy to a worker

_Piece = tuple[int, int, bytes, bytes]  # an `Image` without its start


def expand_images(
    text: str,
    messages: list[ChatMessage],
    served: ServedModel,
    limit: int,
    tokenize: Callable[[str], list[int]],
    choices: int = 1,
) -> tuple[list[int], tuple[Image, ...]]:
    """`text` has the model's placeholder where each image goes. They may take `limit` tokens together."""
    rules, placeholder = served.model.image_rules, served.model.image_placeholder
    if not rules or not (image_inputs := image_inputs_in(messages)):
        return tokenize(text), ()
    files.check_image_count(len(image_inputs), "messages")
    if (found := text.count(placeholder)) != len(image_inputs):
        cause = f"the text may not hold {placeholder}" if found > len(image_inputs) else "it drops the others"
        fact = f"the chat template made room for {found} images, and `messages` has {len(image_inputs)}"
        raise invalid("messages", f"{fact}: {cause}")
    sources = [
        files.read_url(image_input.url, image_input.param, served.fetched) for image_input in image_inputs
    ]
    _check_sizes(image_inputs, sources, rules, limit, choices)

    first, *between = text.split(placeholder)
    texts, pieces = [first], list[_Piece]()
    for image_input, source, after in zip(image_inputs, sources, between, strict=True):
        decoded = files.decode(source, image_input.param)
        layout = scaling.lay_out(decoded.size, rules, image_input.low_detail)
        texts += scaling.spell(layout, rules, served.model.image_token_text), after
        for piece in scaling.cut(decoded, layout, rules):
            pixels, digest = piece.tobytes(), sha256(b"%d %d " % piece.size)
            digest.update(pixels)
            pieces.append((piece.height // rules.cell, piece.width // rules.cell, digest.digest(), pixels))
    return _spread(tokenize("".join(texts)), pieces, rules.token)


def _check_sizes(
    image_inputs: list[ImageInput], sources: list[bytes], rules: ImageRules, limit: int, choices: int
) -> None:
    sent = tokens = 0
    for image_input, source in zip(image_inputs, sources, strict=True):
        size = files.measure(source, image_input.param)
        sent += size[0] * size[1]
        tokens += scaling.lay_out(size, rules, image_input.low_detail).tokens(rules.cell)
    if tokens > limit:
        raise too_long("messages", f"the images in `messages` take {tokens} tokens", limit)
    scaled = tokens * rules.cell**2
    for pixels, most, state in (
        (sent, MAX_SENT_PIXELS, "together"),
        (scaled, MAX_SCALED_PIXELS, "once scaled for the model"),
    ):
        if pixels > most:
            fact = f"the images in `messages` have {pixels:,} pixels {state}"
            message = f"{fact}, and a request may have {most:,}; scale them down, or send fewer"
            raise invalid("messages", message, "image_too_large")
    if choices > (most := MAX_COPIED_PIXELS // scaled):
        message = f"`n` is {choices}, and with images this large it may be {most}"
        raise invalid("n", message, "image_too_large")


def _spread(short: list[int], pieces: list[_Piece], token: int) -> tuple[list[int], tuple[Image, ...]]:
    """Each piece has one token in `short`, and gets one for each of its cells."""
    if short.count(token) != len(pieces):
        raise invalid("messages", "the text of `messages` holds the model's token for images")
    prompt, images, done = list[int](), [], 0
    for piece in pieces:
        position = short.index(token, done)
        prompt += short[done:position]
        images.append(Image(len(prompt), *piece))
        prompt += [token] * images[-1].tokens
        done = position + 1
    return prompt + short[done:], tuple(images)
