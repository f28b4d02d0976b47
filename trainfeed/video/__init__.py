"""The video reader: index, plan, decode, convert."""
