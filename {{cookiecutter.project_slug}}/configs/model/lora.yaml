_target_: models.lora.lora
name: distilbert/distilgpt2 # a causal language model on the Hugging Face hub, or its folder
revision: null
rank: 8
alpha: 16
dropout: 0.05
modules: null # the layers to adapt; null is peft's choice for the architecture
