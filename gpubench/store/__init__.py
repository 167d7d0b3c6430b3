"""The profile's CSV format, and exports."""
