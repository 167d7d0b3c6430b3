"""The profile's CSV format."""
