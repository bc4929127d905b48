"""LoRA adapters: their PEFT configs and their weights. `layers/linear.py` applies them."""
