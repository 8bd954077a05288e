"""Generated images, small seeded vision checkpoints, and transformers as the reference for chats."""

import base64
import io
import json
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import transformers
from PIL import Image, ImageOps
from tokenizers import Tokenizer, models, pre_tokenizers

from baton_runtime.api.bodies import parse
from baton_runtime.api.endpoint import ServedModel
from baton_runtime.api.model import ModelFrontend
from baton_runtime.api.openai.chat import plan_chat
from baton_runtime.api.openai.requests import ChatRequest
from baton_runtime.checkpoint.files import Checkpoint
from baton_runtime.checkpoint.tokenizer_files import read_tokenizer_files
from baton_runtime.options import EngineOptions
from baton_runtime.protocol.messages import SamplingParams
from baton_runtime.sampling.sampler import Sampler
from baton_runtime.scheduler.request import Request
from baton_runtime.scheduler.scheduler import Scheduler
from tests.support.models.checkpoints import SHAPE, VOCAB
from tests.support.models.hybrid import QWEN, QWEN_MOE
from tests.support.runners.in_process import load_runner

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
FAMILIES = ("Qwen2VL", "Qwen2_5_VL", "Qwen3VL", "Qwen3VLMoe", "Qwen3_5", "Qwen3_5Moe", "Idefics3", "Gemma3")
IMAGE, START, END = "<|image_pad|>", "<|vision_start|>", "<|vision_end|>"
TILE_TAGS = [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
MARKERS = [IMAGE, START, END, "<image>", "<fake_token_around_image>", "<global-img>", *TILE_TAGS]
IDS = {marker: VOCAB - len(MARKERS) + number for number, marker in enumerate(MARKERS)}
GEMMA_TOKENS = 9  # of an image
QWEN3_PROCESSOR = {  # as Qwen publishes it
    "size": {"longest_edge": 16777216, "shortest_edge": 65536},
    "patch_size": 16,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "image_mean": [0.5, 0.5, 0.5],
    "image_std": [0.5, 0.5, 0.5],
    "processor_class": "Qwen3VLProcessor",
    "image_processor_type": "Qwen2VLImageProcessorFast",
}
# Like SmolVLM2's, it shows nothing of a content that is a string.
TEMPLATE = (
    "{% for m in messages %}{% for part in m.content %}"
    "{% if part.type == 'image' %}PLACE{% elif part.type == 'text' %}{{ part.text }}{% endif %}"
    "{% endfor %} t3 {% endfor %}"
)


def noise(width, height, seed=0):
    rng = np.random.default_rng([seed, width, height])
    coarse = Image.fromarray(rng.integers(0, 256, (5, 5, 3), np.uint8)).resize((width, height))
    return Image.blend(coarse, Image.fromarray(rng.integers(0, 256, (height, width, 3), np.uint8)), 0.3)


def file_of(image, kind="PNG", **settings):
    image.save(file := io.BytesIO(), kind, **settings)
    return file.getvalue()


def data_url(file):
    return "data:image/png;base64," + base64.b64encode(file).decode()


def ask(*parts, detail="auto"):
    """A user's message. A part is a text, an image, or an image's file."""
    files = [file_of(part) if isinstance(part, Image.Image) else part for part in parts]
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": data_url(part), "detail": detail}}
        for part in files
    ]
    return [{"role": "user", "content": content}]


def _qwen2_parts(family, text, width):
    vision = {"depth": 3, "num_heads": 2, "patch_size": 14}
    if family == "Qwen2VL":
        vision |= {"embed_dim": width, "hidden_size": text["hidden_size"], "mlp_ratio": 2}
    else:
        vision |= {"hidden_size": width, "out_hidden_size": text["hidden_size"]}
        vision |= {"intermediate_size": 44, "window_size": 56, "fullatt_block_indexes": [1]}
    eighth = text["head_dim"] // 16
    sections = [2 * eighth, 3 * eighth, 3 * eighth]
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": sections}
    return {"rope_parameters": rope}, vision, {"min_pixels": 56 * 56, "max_pixels": 100 * 28 * 28}


def _qwen3_parts(family, text, width):
    """Some images have more patches on a side than the 7 learned positions, and some have fewer."""
    vision = {"depth": 3, "num_heads": 2, "hidden_size": width, "out_hidden_size": text["hidden_size"]}
    vision |= {"intermediate_size": 44, "num_position_embeddings": 49}
    rope, pairs = {"rope_type": "default", "rope_theta": 100.0}, text["head_dim"] // 2
    if "VL" in family:
        vision["deepstack_visual_indexes"] = [0, 2]
        rope["mrope_section"] = [pairs // 2, pairs // 4, pairs // 4]
        # A stack of gates and values is square, so its shape does not say whether it is transposed.
        experts = {
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": text["hidden_size"] // 2,
        }
        own = {"num_hidden_layers": 4} | (experts if "Moe" in family else {})
    else:
        rope |= {"mrope_section": [pairs // 4, pairs // 8, pairs // 8], "partial_rotary_factor": 0.5}
        # A head of a delta net can put out almost zero. With the usual epsilon, its norm would magnify
        # rounding a thousandfold, and the logits would depend on the number of threads.
        own = {"pad_token_id": 0, "rms_norm_eps": 1e-2} | (QWEN_MOE if "Moe" in family else QWEN)
    size = {"shortest_edge": 64 * 64, "longest_edge": 100 * 32 * 32}
    return own | {"rope_parameters": rope}, vision, QWEN3_PROCESSOR | {"size": size}


def write_vision(folder, family, encoder_width=32, **changes):
    """Token 17 is the word "t17". A Qwen's windows are 2 by 2 cells, and a tile is 3 by 3."""
    torch.manual_seed(0)
    text = SHAPE | changes
    if family in ("Idefics3", "SmolVLM"):
        vision = {"hidden_size": encoder_width, "intermediate_size": 48, "num_hidden_layers": 2}
        vision |= {"num_attention_heads": 2, "image_size": 50, "patch_size": 8}
        own = {"image_token_id": IDS["<image>"], "scale_factor": 2}
        text |= {"model_type": "llama", "pad_token_id": 0}
        processor = {"size": {"longest_edge": 150}, "max_image_size": {"longest_edge": 50}}
        place = "<image>"
    elif family == "Gemma3":
        vision = {"hidden_size": encoder_width, "intermediate_size": 48, "num_hidden_layers": 2}
        vision |= {"num_attention_heads": 2, "image_size": 48, "patch_size": 8, "vision_use_head": False}
        own = {"image_token_index": IDS[IMAGE], "boi_token_index": IDS[START], "eoi_token_index": IDS[END]}
        own |= {"mm_tokens_per_image": GEMMA_TOKENS, "tie_word_embeddings": False}
        # The window is shorter than an image, so that it hides some of an image's tokens from others.
        text = SHAPE | {"num_hidden_layers": 3, "sliding_window": 6, "sliding_window_pattern": 2} | changes
        text |= {"query_pre_attn_scalar": 12 * text["head_dim"]}  # its norms' weights are about 2
        processor, place = {"size": {"height": 48, "width": 48}, "do_pan_and_scan": None}, START
    else:
        parts = _qwen2_parts if "Qwen2" in family else _qwen3_parts
        decoder, vision, processor = parts(family, text, encoder_width)
        text = SHAPE | decoder | changes
        if "Qwen2" in family:
            del text["head_dim"]
        own = {"image_token_id": IDS[IMAGE], "vision_start_token_id": IDS[START], "video_token_id": VOCAB}
        place = START + IMAGE + END
    config = getattr(transformers, f"{family}Config")(text_config=text, vision_config=vision, **own)
    model = getattr(transformers, f"{family}ForConditionalGeneration")(config)
    for name, weight in model.named_parameters():
        inputs = weight.shape[-1] if ".experts." in name else weight[0].numel()
        spread = 0.3 if weight.dim() == 1 else 1.5 / inputs**0.5
        weight.data.normal_(("norm" in name or "ln_q" in name) and name.endswith("weight"), spread)
    model.lm_head.weight.data[-len(MARKERS) :] = 0  # transformers cannot read back an answer that has one
    model.save_pretrained(folder)
    plain = {f"t{i}": i for i in range(VOCAB - len(MARKERS))}
    words = Tokenizer(models.WordLevel(plain | IDS, "t0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.add_special_tokens(MARKERS)
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    Path(folder, "preprocessor_config.json").write_text(json.dumps(processor))
    template = {"chat_template": TEMPLATE.replace("PLACE", place)}
    Path(folder, "chat_template.json").write_text(json.dumps(template))
    return str(folder)


@cache
def served(model):
    checkpoint = Checkpoint(model, None)
    vocab = checkpoint.config["text_config"]["vocab_size"]
    return ServedModel(
        "model", ModelFrontend(read_tokenizer_files(checkpoint, EngineOptions()), vocab), [4096]
    )


def planned(model, messages):
    """The choice that a router makes of them."""
    (choice,) = plan_chat(
        parse(json.dumps({"messages": messages}).encode(), ChatRequest), served(model)
    ).choices
    return choice


def request_for(model, messages, count, output=(), **sampling):
    choice = planned(model, messages)
    return Request.for_generation(
        choice.prompt, list(output), SamplingParams(count, **sampling), 4096, images=choice.images
    )


@cache
def reference(model, dtype=torch.float32):
    return transformers.AutoModelForImageTextToText.from_pretrained(model, dtype=dtype).eval()


def images_of(messages):
    parts = [part for message in messages for part in message["content"] if "image_url" in part]
    files = [base64.b64decode(part["image_url"]["url"].partition(",")[2]) for part in parts]
    return [ImageOps.exif_transpose(Image.open(io.BytesIO(file))) for file in files]


@cache
def _qwen_processor(model):
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

    return Qwen2VLImageProcessorPil.from_pretrained(model)


@cache
def _idefics_processor(model):
    from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

    images = Idefics3ImageProcessorPil.from_pretrained(model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    return transformers.Idefics3Processor(images, tokenizer, image_seq_len=64 if model == SMOLVLM else 9)


@cache
def _gemma_processor(model):
    from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil

    marks = {"boi_token": START, "eoi_token": END, "image_token": IMAGE}
    tokenizer = transformers.TokenizersBackend.from_pretrained(model, extra_special_tokens=marks)
    images = Gemma3ImageProcessorPil.from_pretrained(model)
    return transformers.Gemma3Processor(images, tokenizer, image_seq_length=GEMMA_TOKENS)


def reference_inputs(model, messages, **settings):
    """Qwen's whole processor needs torchvision for videos, so its image processor's counts are used here."""
    images, checkpoint = images_of(messages), Checkpoint(model, None)
    template = read_tokenizer_files(checkpoint, EngineOptions()).chat_template
    theirs = json.loads(json.dumps(messages).replace('"type": "image_url"', '"type": "image"'))
    is_qwen = "qwen" in checkpoint.config["model_type"]
    tokenizer = _tokenizer(model)
    text = tokenizer.apply_chat_template(
        theirs, chat_template=template, tokenize=False, add_generation_prompt=True
    )
    if not images:
        return dict(tokenizer(text, return_tensors="pt", return_token_type_ids=False))
    if checkpoint.config["model_type"] == "gemma3":
        return dict(_gemma_processor(model)(text=text, images=[images], return_tensors="pt"))
    if not is_qwen:
        return dict(_idefics_processor(model)(text=text, images=[images], return_tensors="pt", **settings))
    inputs = dict(_qwen_processor(model)(images, return_tensors="pt", **settings))
    counts = [*(inputs["image_grid_thw"].prod(1) // 4).tolist(), 0]
    text = "".join(part + IMAGE * count for part, count in zip(text.split(IMAGE), counts, strict=True))
    inputs |= tokenizer(text, return_tensors="pt", return_token_type_ids=False)
    return inputs | {"mm_token_type_ids": (inputs["input_ids"] == IDS[IMAGE]).int()}


@cache
def _tokenizer(model):
    """Qwen3.5's own class would lose all of a seeded checkpoint's words."""
    kind = transformers.AutoTokenizer if model == SMOLVLM else transformers.TokenizersBackend
    return kind.from_pretrained(model)


@torch.inference_mode()
def reference_answer(model, messages, count, **settings):
    """The `count` greedy tokens, past any end of sequence, and their logits."""
    inputs = reference_inputs(model, messages, **settings)
    config = transformers.GenerationConfig(
        max_new_tokens=count,
        do_sample=False,
        eos_token_id=-1,
        pad_token_id=0,
        output_logits=True,
        return_dict_in_generate=True,
    )
    reference(model).model.rope_deltas = None  # Qwen keeps the last chat's
    result = reference(model).generate(**inputs, generation_config=config)
    return result.sequences[0, -count:].tolist(), torch.cat(result.logits)


def chats():
    """Images that are wide, tall, tiny and too large; side by side and apart; and a chat without any."""
    return [
        ask("t5 t6 ", noise(200, 90), " t7 t8 t9"),
        ask(noise(60, 170), noise(20, 20), " t10 ", noise(500, 400), " t11"),
        ask("t12 t13 t14 t15"),
        ask("t5 t6 ", noise(200, 90, seed=1), " t7 t8 t9"),
    ]


def run(runner, requests, scheduler=None):
    """Each request's output. Two steps are in flight, as in a worker."""
    scheduler, waits = scheduler or Scheduler(runner.limits), []
    for request in requests:
        scheduler.add(request)
    while scheduler.waiting or scheduler.num_active:
        while scheduled := scheduler.schedule():
            steps = scheduled.batches
            waits.append(runner.execute_model(steps[0]))
        scheduler.commit([waits.pop(0)()])
    return [request.tokens[request.num_prompt_tokens :] for request in requests]


def recorded_logits(model, chats, count, device="cpu", **options):
    """Generate greedily. Returns the runner, the outputs, and each one's logits as [count, vocabulary]."""
    sample, latest = Sampler.sample, torch.zeros(len(chats), VOCAB, device=device)

    def recording(sampler, hidden, arrays):  # CUDA graphs capture this copy too
        latest[: len(hidden)] = sampler.logits(hidden)
        return sample(sampler, hidden, arrays)

    with mock.patch.object(Sampler, "sample", recording):
        runner = load_runner(model, device, max_running_requests=len(chats), **options)
        scheduler, logits = Scheduler(runner.limits), {request_for(model, chat, count): [] for chat in chats}
        for request in logits:
            scheduler.add(request)
        while scheduled := scheduler.schedule():
            steps = scheduled.batches
            for request in scheduler.commit([runner.execute_model(steps[0])()]).requests:
                logits[request].append(latest[steps[0].rows.index(request.row)].to("cpu", copy=True))
    outputs = [request.tokens[request.num_prompt_tokens :] for request in logits]
    return runner, outputs, [torch.stack(rows) for rows in logits.values()]


def with_output(inputs, output):
    """transformers' `inputs`, followed by these tokens."""
    more = torch.tensor([output])
    fills = {"input_ids": more, "attention_mask": more * 0 + 1}
    fills |= dict.fromkeys(("mm_token_type_ids", "token_type_ids"), more * 0)
    return inputs | {
        name: torch.cat([inputs[name], fill.to(inputs[name].dtype)], dim=1)
        for name, fill in fills.items()
        if name in inputs
    }


@torch.inference_mode()
def reference_logits(model, messages, output, dtype=torch.float32):
    """Those from which each token of `output` is drawn."""
    theirs = reference(model, dtype)
    theirs.model.rope_deltas = None
    return (
        theirs(**with_output(reference_inputs(model, messages), output[:-1]))
        .logits[0, -len(output) :]
        .float()
    )
