"""From a config and flags to cases."""
