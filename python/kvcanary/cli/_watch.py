"""The parent of `kvcanary run`'s command. It runs as a script, with only the standard library."""

import ctypes
import os
import resource
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable

PATIENCE_SECONDS = 120.0
_PASSED_ON = {
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGALRM,
}
_AWAITED = {*_PASSED_ON, signal.SIGCHLD}
_PR_SET_PDEATHSIG = 1
_WHAT_IS_GUARDED = (
    "Only vLLM, SGLang and the continuous batching of transformers are guarded, in a Python that has kvcanary "
    "and is not run with -E, -I or -S"
)


def _say(message: str) -> None:
    print(f"kvcanary run: {message}", file=sys.stderr, flush=True)


def _prepare_child(mask: Iterable[int]) -> None:
    # SIGKILL cannot be passed on, and must not leave the server running.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _wait(child: "subprocess.Popen[bytes]", is_guarded: Callable[[], bool], patience: float) -> int:
    deadline: float | None = time.monotonic() + patience
    while (status := child.poll()) is None:
        if deadline is None:
            received = signal.sigwaitinfo(_AWAITED)
        elif early := signal.sigtimedwait(_AWAITED, max(deadline - time.monotonic(), 0)):
            received = early
        else:
            deadline = None
            if not is_guarded():
                _say(
                    f"WARNING: no engine has started a guard in {patience:.0f} seconds. "
                    f"If the command is serving by now, it is UNGUARDED. {_WHAT_IS_GUARDED}"
                )
            continue
        # The terminal sends Ctrl-C to the command too, and a server takes a second one for an order to quit at once.
        from_keyboard = received.si_pid == 0 and received.si_code > 0 and received.si_signo != signal.SIGHUP
        if received.si_signo in _PASSED_ON and not from_keyboard:
            child.send_signal(received.si_signo)
    return status


def watch(command: list[str], patience: float = PATIENCE_SECONDS) -> int:
    """The command's exit status, which is negative for a signal."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, no status can be had
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
    with tempfile.NamedTemporaryFile(prefix="kvcanary-run-") as marker:

        def is_guarded() -> bool:
            return os.fstat(marker.fileno()).st_size > 0

        try:
            child = subprocess.Popen(
                command,
                env={**os.environ, "KVCANARY_RUN_MARKER": marker.name},
                close_fds=False,
                preexec_fn=lambda: _prepare_child(mask),
            )
        except OSError as error:
            _say(f"cannot run {command[0]!r}: {error.strerror}")
            return 127 if isinstance(error, FileNotFoundError) else 126
        status = _wait(child, is_guarded, patience)
        if not is_guarded():
            _say(f"WARNING: no engine started a guard, so the command ran UNGUARDED. {_WHAT_IS_GUARDED}")
    return status


def _exit_as(status: int) -> None:
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # ours would replace the command's core file
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        signal.raise_signal(-status)
    sys.exit(status)


if __name__ == "__main__":
    _exit_as(watch(sys.argv[1:]))
