"""From configs, presets and flags to the cases of a run."""
