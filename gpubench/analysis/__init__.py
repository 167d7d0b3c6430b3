"""Pure functions over profiles."""
