"""What `run` and `show` print, from a profile alone."""

from gpubench.render.tables.profile import print_profile

__all__ = ["print_profile"]
