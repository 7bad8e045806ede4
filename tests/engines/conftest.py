"""Tests against real engines. ci/engines installs the engines and switches these tests on."""

import os

from engines.servers import SGLANG_ENVIRONMENT

if os.environ.get("KVCANARY_ENGINE_TESTS") == "1":
    # Tests that import SGLang need the same settings as its server.
    os.environ.update(SGLANG_ENVIRONMENT)
else:
    collect_ignore_glob = ["*"]
