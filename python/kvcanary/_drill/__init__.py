"""The catalogue behind `kvcanary drill`: faults to catch and traffic to leave alone, through the public API."""
