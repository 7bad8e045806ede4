"""SGLang's modules in this process, with the plugin loaded through its entry point. That cannot be undone."""

import functools
import os
from unittest import mock


@functools.cache
def load_plugin():
    from sglang.srt.plugins import load_plugins
    from sglang.srt.runtime_context import get_context

    get_context().override_server_args(device="cpu").install()
    with mock.patch.dict(os.environ, KVCANARY_SGLANG="1", KVCANARY_SGLANG_SCRUB_PERIOD="4"):
        load_plugins()
