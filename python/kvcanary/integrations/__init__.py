"""kvcanary inside serving engines. Each needs its engine installed."""
