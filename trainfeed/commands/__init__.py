"""The commands that work on a config or an environment, and train nothing."""
