"""A pretrained causal language model, frozen, with LoRA adapters to train."""

from collections.abc import Sequence

from torch import nn

from utils.base.errors import UserError, needs_extra, require


def lora(
    name: str,
    revision: str | None = None,
    rank: int = 8,
    alpha: float = 16,
    dropout: float = 0.0,
    modules: Sequence[str] | str | None = None,
    longest: int = 0,  # of the examples, in tokens
) -> nn.Module:
    with needs_extra("hub"):
        import peft
        import transformers

    try:
        base = transformers.AutoModelForCausalLM.from_pretrained(name, revision=revision)
    except OSError as error:
        raise UserError(f"cannot load model.name={name}: {error}") from error
    limit = getattr(base.config, "n_positions", longest)
    require(longest <= limit, f"{name} reads at most {limit} tokens; set data.context={limit}")
    base.config.use_cache = False
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=alpha,
        lora_dropout=dropout,
        target_modules=modules,
        fan_in_fan_out=any(type(layer).__name__ == "Conv1D" for layer in base.modules()),  # GPT-2
    )
    return peft.get_peft_model(base.float(), config)
