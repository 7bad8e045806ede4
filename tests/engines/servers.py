"""Real servers on loopback, each for the length of a `with` block.

with sglang_server("--page-size", "16", env={"NAME": "1"}, plugins=["cpu_canary"]) as server:
    httpx.post(f"{server.url}/generate", json=...)
    assert "Traceback" not in server.log()
"""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import httpx

START_SECONDS = 600

SGLANG_ENVIRONMENT = {
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",  # on a busy machine, threads that spin for each other are many times slower
    "SGLANG_HOST_IP": "127.0.0.1",
    "SGLANG_RUST_BUILD_MODE": "never",
    "SGLANG_USE_CPU_ENGINE": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "TRITON_INTERPRET": "1",
}

SGLANG_FLAGS = (
    "--device=cpu",
    "--dtype=bfloat16",
    "--attention-backend=torch_native",
    "--sampling-backend=pytorch",
    "--grammar-backend=none",
    "--disable-overlap-schedule",
    "--disable-decode-cuda-graph",
    "--disable-prefill-cuda-graph",
    "--skip-server-warmup",
    "--max-total-tokens=4096",
)


class ServerDidNotStart(Exception):
    """The message ends with the server's whole log."""


@dataclass
class Server:
    url: str
    process: subprocess.Popen
    log_path: Path

    def log(self):
        """Everything that the server has printed so far."""
        return self.log_path.read_text(errors="replace")


def engines_folder():
    return Path(os.environ["KVCANARY_ENGINES_DIR"])


@contextlib.contextmanager
def sglang_server(*flags, env=None, plugins=()):
    """SGLang on the CPU. `flags` come last, so they win.

    `plugins` names modules in tests/engines/plugins; each one's `register()` runs in every server process.
    """
    with tempfile.TemporaryDirectory() as folder:
        _declare_plugins(Path(folder), plugins)
        path = [folder, str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")]
        environment = {
            **SGLANG_ENVIRONMENT,
            "PYTHONPATH": os.pathsep.join(filter(None, path)),
            # torch's default rendezvous, a TCP store, listens on every interface.
            "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{folder}/rendezvous",
            **(env or {}),
        }
        model = f"--model-path={engines_folder() / 'model'}"
        command = [sys.executable, "-m", "sglang.launch_server", model, *SGLANG_FLAGS, *flags]
        with serve(command, environment, "/model_info") as server:
            # SGLang only logs a plugin that fails, and a test would then pass without it.
            log = server.log()
            if "Failed to apply hooks" in log or "Failed to execute" in log or "Failed to load plugin" in log:
                raise ServerDidNotStart(f"a plugin failed:\n{log}")
            yield server


def llama_cpp_server(*flags, env=None):
    """llama.cpp's server with the same model."""
    folder = engines_folder()
    command = [folder / "llama.cpp/bin/llama-server", "--model", folder / "model.gguf", "--ctx-size", "4096"]
    return serve([*command, "--threads", "1", *flags], env or {}, "/health")


def _declare_plugins(folder, plugins):
    metadata = folder / "engine_test_plugins-0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: engine-test-plugins\nVersion: 0\n")
    entries = "".join(f"{name} = engines.plugins.{name}:register\n" for name in plugins)
    (metadata / "entry_points.txt").write_text(f"[sglang.srt.plugins]\n{entries}")


@contextlib.contextmanager
def serve(command, environment, ready_path):
    """Any server that takes --host and --port."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with tempfile.NamedTemporaryFile(suffix=".log") as log:
        process = subprocess.Popen(
            [*command, "--host", "127.0.0.1", "--port", str(port)],
            env={**os.environ, "PYTHONUNBUFFERED": "1", **environment},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # so that its workers can be stopped with it
        )
        server = Server(f"http://127.0.0.1:{port}", process, Path(log.name))
        try:
            _wait_until_ready(server, ready_path)
            yield server
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _wait_until_ready(server, path):
    deadline = time.monotonic() + START_SECONDS
    while server.process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(httpx.TransportError):
            if httpx.get(server.url + path, trust_env=False).status_code in (200, 401):
                return
        time.sleep(0.5)
    status = server.process.returncode
    cause = f"no answer in {START_SECONDS} s" if status is None else f"exit status {status}"
    raise ServerDidNotStart(f"{cause}:\n{server.log()}")
