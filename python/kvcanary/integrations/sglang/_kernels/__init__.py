"""`KVCANARY_KERNELS=1`: kvcanary's kernels behind SGLang's logprobs, softcap and compress planner."""
