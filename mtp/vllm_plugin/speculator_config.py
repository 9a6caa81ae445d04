"""How vLLM 0.35 learns of our speculator. Every process imports this, so it names that by text."""

from vllm.v1.worker.gpu.spec_decode.mtp.config import MTPSpeculatorConfig


class LookupSpeculatorConfig(MTPSpeculatorConfig):  # type: ignore[misc]
    speculator_class = "mtp.vllm_plugin.speculator.LookupSpeculator"
    prefer_dense_token_history = True  # or lookup would read the texts over the GPU's bus
