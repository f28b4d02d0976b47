"""trainfeed in LLaMA-Factory: the YAML key, and the hooks that it switches on."""
