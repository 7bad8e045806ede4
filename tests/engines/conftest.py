"""Tests against real engines. ci/engines installs the engines and switches these tests on."""

import os
import signal

from engines.servers import SGLANG_ENVIRONMENT

if os.environ.get("KVCANARY_ENGINE_TESTS") == "1":
    # Tests that import SGLang need the same settings as its server.
    os.environ.update(SGLANG_ENVIRONMENT)
    # The servers have sessions of their own, so a time limit that kills pytest must unwind and stop them.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
else:
    collect_ignore_glob = ["*"]
