"""GLM-4.5 to 4.7: DeepSeek's layout and experts. All but Flash have grouped-query attention."""

from mtp.head.families.deepseek import EXPERT_KEYS, EXTRA_LAYER, LATENT_ATTENTION_KEYS
from mtp.head.families.family import Family, TransformersBlock

GLM_4_5 = Family(
    "GLM-4.5",
    EXTRA_LAYER,
    ("glm4_moe",),
    block=TransformersBlock(
        "glm4_moe.Glm4MoeDecoderLayer",
        (*EXPERT_KEYS, "attention_bias", "use_qk_norm"),
        {"first_k_dense_replace": 0},
    ),
)
GLM_4_7_FLASH = Family(
    "GLM-4.7-Flash",
    EXTRA_LAYER,
    ("glm4_moe_lite",),
    block=TransformersBlock(
        "glm4_moe_lite.Glm4MoeLiteDecoderLayer",
        EXPERT_KEYS + LATENT_ATTENTION_KEYS,
        {"mlp_layer_types": ["sparse"]},
    ),
)
