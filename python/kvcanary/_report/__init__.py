"""`kvcanary report`: from the lines of logs to incidents. docs/report.md has the rules."""
