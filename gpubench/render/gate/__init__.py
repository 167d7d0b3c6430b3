"""The gate's and the fleet's verdicts, for people and for machines."""
