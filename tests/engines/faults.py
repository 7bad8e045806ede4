"""An SGLang server whose cache can be corrupted on request."""

import contextlib
import tempfile
from pathlib import Path

from engines.servers import sglang_server

# Small pages keep the prompts short.
PAGE_SIZE = 4


@contextlib.contextmanager
def corruptible_sglang(*flags):
    """Yields the server, and a context manager that holds a fault of plugins/corrupt_cache.py on."""
    with tempfile.TemporaryDirectory() as folder:
        switch = Path(folder) / "fault"

        @contextlib.contextmanager
        def fault(name):
            switch.write_text(name)
            try:
                yield
            finally:
                switch.unlink()

        flags = (f"--page-size={PAGE_SIZE}", "--sleep-on-idle", *flags)
        env = {"KVCANARY_TEST_FAULT_FILE": str(switch)}
        with sglang_server(*flags, env=env, plugins=["corrupt_cache"]) as server:
            yield server, fault
