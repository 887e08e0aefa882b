"""From a conversation to a prompt, through the model's chat template."""
