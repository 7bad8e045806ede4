"""`KVCANARY_SGLANG=1`: SGLang's own canary, on our kernels."""
