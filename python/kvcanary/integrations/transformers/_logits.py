"""Reads the logits before the engine's argmax. That may be in a CUDA graph, which then holds our kernel too."""

from collections.abc import Callable, Sequence
from typing import Any

from kvcanary.engine._fuse import Fuse
from kvcanary.engine._hooks import Hooks
from kvcanary.engine._logits import LogitsReader, Reading

Original = Callable[..., Any]


def factory_name(manager: Any) -> str:
    """Of the method that gives a manager its processor, for a warm-up and for each run of its loop."""
    return "_get_batch_processor" if hasattr(manager, "_get_batch_processor") else "_create_batch_processor"


def with_tap(manager: Any, factory: Callable[[], Any]) -> Any:
    """The processor, which gets a tap before any graph is captured."""
    is_new, processor = manager.batch_processor is None, factory()
    if not hasattr(processor, "_kvcanary_logits"):
        processor._kvcanary_logits = LogitsTap(processor, is_new)
    return processor


def remove_tap(processor: Any) -> None:
    """It stays if graphs may write to its memory."""
    if hasattr(processor, "_kvcanary_logits") and not any(processor.cb_config.cuda_graph_booleans):
        vars(processor).pop("_kvcanary_logits").hooks.remove()


def _obstacle(processor: Any, is_new: bool) -> str | None:
    runner, config = processor.model_runner, processor.cb_config
    if not hasattr(runner, "_sample"):
        return "this release samples in an unknown way"
    if runner.do_sample:
        return "with do_sample, torch itself stops the engine at a NaN"
    if config.varlen_compile_config is not None or config.decode_compile_config is not None:
        return "sampling is compiled"
    if any(config.cuda_graph_booleans) and not is_new:
        return "graphs were captured before `attach`"
    return None


class LogitsTap:
    """Async batching alternates between two sets of buffers and graphs, so each has a reader of its own."""

    def __init__(self, processor: Any, is_new: bool) -> None:
        self.obstacle, self.hooks = _obstacle(processor, is_new), Hooks()
        self._io, self._most_rows = processor.inputs_and_outputs, processor.cb_config.max_requests_per_batch
        self._masked: bool = processor.logit_processor.do_processing
        self._readers: dict[int, LogitsReader] = {}
        self._fuse = Fuse("log")
        if self.obstacle is None:
            self.hooks.wrap(processor.model_runner, "_sample", self._sample)

    def reading(self, scheduled: Sequence[Any]) -> Reading | None:
        """Of the forward that has just been launched. Any further rows are padding."""
        if self._fuse.fault is not None:
            raise RuntimeError(self._fuse.fault)
        if self.obstacle is not None:
            return None
        owners = [
            (each.state.request_id, each.state.position_offset) for each in scheduled if each.has_new_token
        ]
        reader = self._readers[getattr(self._io, "current_pair", 0)]
        return Reading(reader, len(owners), owners.__getitem__, masked=self._masked)

    def _sample(self, original: Original, scores: Any, *args: Any, **kwargs: Any) -> Any:
        self._fuse.run(self._start, scores)
        return original(scores, *args, **kwargs)

    def _start(self, scores: Any) -> None:
        """A forward runs once before it is captured, so no reader is made during a capture."""
        pair = getattr(self._io, "current_pair", 0)
        if (reader := self._readers.get(pair)) is None:
            reader = self._readers[pair] = LogitsReader(scores.device, self._most_rows)
        reader.start(scores[0, : self._most_rows])
