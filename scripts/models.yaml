# The names by which people know each `model_type`, for the list in docs/reference/models.md. Every family in
# the registry needs an entry. Any other entry runs through the fallback, and needs a test there.
# "A: b" gives the name A a note of its own, in the place of the entry's.
apertus: {names: [Apertus]}
arcee: {names: [Arcee AFM]}
cohere2: {names: [Command A, Command R7B]}
deepseek_v2: {names: [DeepSeek-Coder-V2, "DeepSeek-V2, V2-Lite, V2.5"], notes: "MoE, MLA"}
deepseek_v3: {names: [DeepSeek-R1, "DeepSeek-V3, V3.1"], notes: "MoE, MLA"}
ernie4_5_moe: {names: [ERNIE 4.5 MoE]}
exaone4: {names: [EXAONE 4.0]}
gemma: {names: [CodeGemma, Gemma 1]}
gemma2: {names: [Gemma 2]}
gemma3: {names: ["Gemma 3 4B, 12B, 27B"], notes: "[Images](../guides/vision.md)"}
gemma3_text: {names: ["Gemma 3 270M, 1B"]}
gemma4:
  names:
    - Gemma 4 31B
    - "Gemma 4 26B-A4B, E2B, E4B": "Text only, through the [fallback](#other-models). See [Gemma 4](#gemma-4)."
  notes: "Text only. See [Gemma 4](#gemma-4)."
gemma4_text: {names: ["Gemma 4, saved for text alone"], notes: "See [Gemma 4](#gemma-4)."}
gemma4_unified: {names: [Gemma 4 12B], notes: "Text only. See [Gemma 4](#gemma-4)."}
gemma4_unified_text: {names: ["Gemma 4 12B, saved for text alone"]}
glm: {names: [GLM-4-9B], notes: "Use the checkpoints whose names end in `-hf`."}
glm4: {names: [GLM-4-0414, GLM-Z1]}
glm4_moe: {names: ["GLM-4.5, 4.5-Air, 4.6, 4.7"], notes: MoE}
glm4_moe_lite: {names: [GLM-4.7-Flash], notes: "MoE, MLA"}
gpt2: {names: [GPT-2]}
gpt_bigcode: {names: [StarCoder]}
gpt_neox: {names: [GPT-NeoX, Pythia]}
granite: {names: [Granite 3]}
granite_swa: {names: [Granite SWASH]}
granitemoe: {names: [Granite 3 MoE], notes: MoE}
granitemoehybrid: {names: [Granite 4], notes: "[Hybrid](#hybrid-models), dense and MoE"}
hunyuan_v1_dense: {names: ["Hunyuan, dense"]}
idefics3: {names: [Idefics3, SmolVLM], notes: "[Images](../guides/vision.md)"}
kimi_k2:
  names: [Kimi K2]
  notes: "MoE, MLA. K2 Thinking is published in compressed-tensors INT4, which Baton does not read."
kimi_k25:
  names: [Kimi K2.5 to K2.7]
  notes: "MoE, MLA. Text only. Published in compressed-tensors INT4, which Baton does not read."
kimi_linear: {names: [Kimi Linear], notes: "[Hybrid](#hybrid-models), MoE, MLA"}
llama: {names: [Code Llama, "Llama 2, 3, 3.1, 3.2, 3.3", SmolLM2]}
llama4: {names: ["Llama 4 Scout, Maverick"], notes: "MoE. Text only."}
llama4_text: {names: ["Llama 4, saved for text alone"], notes: MoE}
minicpm3: {names: [MiniCPM3]}
minimax_m2: {names: [MiniMax-M2 to M2.7], notes: MoE}
ministral: {names: [Ministral 8B]}
ministral3: {names: [Devstral 2, "Ministral 3, saved for text alone"]}
mistral: {names: [Mistral 7B, Mistral NeMo, Mistral Small 3]}
mistral3:
  names:
    - Ministral 3
    - "Mistral Small 3.1, 3.2"
    - Mistral Small 4: "MoE, MLA. Text only."
  notes: Text only
mistral4: {names: ["Mistral Small 4, saved for text alone"], notes: "MoE, MLA"}
mixtral: {names: [Mixtral], notes: MoE}
nemotron_h: {names: [Nemotron 3, Nemotron-H], notes: "[Hybrid](#hybrid-models), dense, MoE and latent MoE"}
olmo2: {names: [OLMo 2]}
olmo3: {names: [Olmo 3]}
olmoe: {names: [OLMoE]}
opt: {names: [OPT]}
phi: {names: ["Phi-1.5, Phi-2"]}
phi3: {names: ["Phi-3, Phi-3.5-mini", "Phi-4, Phi-4-mini"], notes: "Some have [LongRoPE](#longrope)."}
qwen2: {names: ["Qwen2, Qwen2.5", QwQ]}
qwen2_5_vl: {names: [MiMo-VL, Qwen2.5-VL], notes: "[Images](../guides/vision.md)"}
qwen2_moe: {names: ["Qwen1.5-MoE, Qwen2-57B-A14B"], notes: MoE}
qwen2_vl: {names: [Qwen2-VL], notes: "[Images](../guides/vision.md)"}
qwen3: {names: [Qwen3, Qwen3-Embedding]}
qwen3_5:
  names: [Qwen3.5 to Qwen3.8]
  notes: "[Hybrid](#hybrid-models), [images](../guides/vision.md). Not Qwen3.8-Flash-Next."
qwen3_5_moe: {names: [Qwen3.5 to Qwen3.8 MoE], notes: "[Hybrid](#hybrid-models), MoE, [images](../guides/vision.md)"}
qwen3_5_moe_text: {names: ["Qwen3.5 to Qwen3.8 MoE, saved for text alone"], notes: "[Hybrid](#hybrid-models), MoE"}
qwen3_5_text: {names: ["Qwen3.5 to Qwen3.8, saved for text alone"], notes: "[Hybrid](#hybrid-models)"}
qwen3_moe: {names: [Qwen3 MoE, Qwen3-Coder], notes: MoE}
qwen3_next: {names: [Qwen3-Next], notes: "[Hybrid](#hybrid-models), MoE"}
qwen3_vl: {names: [Qwen3-VL], notes: "[Images](../guides/vision.md)"}
qwen3_vl_moe: {names: [Qwen3-VL MoE], notes: "MoE, [images](../guides/vision.md)"}
seed_oss: {names: [Seed-OSS]}
smollm3: {names: [SmolLM3]}
smolvlm: {names: [SmolVLM2], notes: "[Images](../guides/vision.md)"}
stablelm: {names: [StableLM 2]}
starcoder2: {names: [StarCoder2]}
