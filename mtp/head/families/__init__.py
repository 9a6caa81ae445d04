"""The families of native heads. A further one is an entry here, and one in its tests.

Every family keeps the embedding at position 0, as transformers does, though vLLM's built-in heads
zero it. MiMo's head was made for states from before the final norm, as Xiaomi's fork of vLLM shows.
Dividing by that norm's gain restores them but for their scale, which the head's first norm removes.
Latent attention is cached expanded, which spares work at each step and costs 96 KiB a token for
DeepSeek-V3.
"""

from mtp.head.families import deepseek, ernie, glm, mimo, qwen

# A tensor belongs to the first whose names find it.
FAMILIES = (
    mimo.MIMO,
    ernie.ERNIE_IN_VLLM,
    ernie.ERNIE,
    qwen.QWEN3_5,
    qwen.QWEN3_5_MOE,
    qwen.QWEN3_NEXT,
    qwen.QWEN3_NEXT_DENSE,
    glm.GLM_4_5,
    glm.GLM_4_7_FLASH,
    deepseek.DEEPSEEK_V3,
)
