"""The likely causes, and what to do about each."""

from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class Cause:
    name: str
    meaning: str
    next_step: str


HARDWARE = Cause(
    "hardware",
    "the GPU or its memory",
    "Drain this GPU. Look for Xid errors in dmesg and in `nvidia-smi -q -d ECC,ROW_REMAPPER`, and run "
    "`dcgmi diag -r 3`. On a CPU, read the host's ECC counters.",
)
TRANSPORT = Cause(
    "transport",
    "the transfer that brought the pages, or its layout",
    "Switch off that offload tier or KV connector, and empty its cache. Check that both its ends agree on layers, "
    "heads, dtype and page size, and that a page is not read before it has landed.",
)
WRITE = Cause(
    "write",
    "a stray or late write, or a skipped copy",
    "Roll back the last change of engine, attention backend or flags. Failing that, switch off speculation, then "
    "offload, then async scheduling, until it stops. If it stays on one GPU, drain that. Send this report to the "
    "engine's maintainers.",
)
TABLES = Cause(
    "tables",
    "the engine's tables or prefix cache",
    "Serve without the prefix cache, or roll the engine back. Unless the mode was heal or fail, a client may have "
    "got text that was computed from another's prompt. Send this report to the engine's maintainers.",
)
MODEL = Cause(
    "model",
    "the model or its quantisation",
    "Serve in bf16, and with a cache that is not quantised. Check the scales and adapters of the first layer "
    "listed, and of the one before it. For logits, check the last layer and the head.",
)
WEIGHTS = Cause(
    "weights",
    "weights or scales that changed outside an update",
    "Restart the server. The `weights_damaged` lines name the tensors. If it follows sleep or an update, roll back "
    "the engine or the trainer; if it comes again on one GPU, drain that.",
)
GUARD_OFF = Cause(
    "guard_off",
    "a fault in kvcanary itself. The server has run unguarded since",
    "Restart the server, and send kvcanary's maintainers the traceback in its log.",
)
UNKNOWN = Cause(
    "unknown",
    "the evidence does not decide",
    "If the evidence names an offload or a transfer, switch that off and empty its cache. Keep the log, and report "
    "on it again with those of other days and hosts. If it stays on one GPU, drain that; if it follows the release, "
    "roll back.",
)
CAUSES = (HARDWARE, TRANSPORT, WRITE, TABLES, MODEL, WEIGHTS, GUARD_OFF, UNKNOWN)
