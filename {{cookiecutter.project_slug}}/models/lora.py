"""A pretrained causal language model, frozen, with LoRA adapters to train."""

import warnings
from collections.abc import Sequence

from torch import nn

from utils.base.errors import UserError, needs_extra


def lora(
    name: str,
    revision: str | None = None,
    rank: int = 8,
    alpha: float = 16,
    dropout: float = 0.0,
    modules: Sequence[str] | str | None = None,
) -> nn.Module:
    with needs_extra("hub"):
        import peft
        import transformers

    try:
        base = transformers.AutoModelForCausalLM.from_pretrained(name, revision=revision)
    except OSError as error:
        raise UserError(f"cannot load model.name={name}: {error}") from error
    base.config.use_cache = False
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=alpha,
        lora_dropout=dropout,
        target_modules=modules,
    )
    warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft corrects it by itself
    return peft.get_peft_model(base.float(), config)
