"""The families of native heads. A further one is an entry here, and one in its tests."""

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
