"""Tiny models in the real engine, and spies that say which of its paths a run took."""

import dataclasses
import functools
import gc
import random
from collections import Counter

import torch
from transformers import AutoConfig, AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

from kvcanary.integrations.transformers import attach

OLD_LAYOUT = "page_size" not in {field.name for field in dataclasses.fields(ContinuousBatchingConfig)}
PAGE, WINDOW, LAYERS = 4, 10, 3

MODELS = {
    "llama": {},
    "gemma2": {"sliding_window": WINDOW, "head_dim": 8},  # layers 0 and 2 slide
    "mistral": {"sliding_window": WINDOW},  # all slide
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "kv_lora_rank": 12,
        "q_lora_rank": 8,
        "qk_rope_head_dim": 4,
        "qk_nope_head_dim": 4,
        "v_head_dim": 8,
    },
}


@functools.cache
def tiny_model(kind, device):
    torch.manual_seed(0)
    sizes = {"vocab_size": 97, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": LAYERS}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.5}
    config = AutoConfig.for_model(kind, **sizes | MODELS[kind], tie_word_embeddings=False)
    return AutoModelForCausalLM.from_config(config).to(device).eval()


def prompt(length, seed):
    return random.Random(seed).choices(range(3, 97), k=length)


def configs(new_tokens=12, copies=1, page=PAGE, **options):
    generation = GenerationConfig(
        max_new_tokens=new_tokens, do_sample=copies > 1, num_return_sequences=copies, eos_token_id=-1
    )
    options = {"num_blocks": 128, "max_batch_tokens": 64, "use_cuda_graph": False, "seed": 0} | options
    options["block_size" if OLD_LAYOUT else "page_size"] = page
    return {
        "generation_config": generation,
        "continuous_batching_config": ContinuousBatchingConfig(**options),
    }


def spy(owner, name, hook):
    setattr(owner, name, functools.partial(hook, getattr(owner, name)))


class Run:
    """Requests that are all queued before the engine starts, so that it schedules them the same way each time."""

    def __init__(self, model, prompts, *, streaming=False, **options):
        self.model, self.prompts, self.streaming = model, prompts, streaming
        if options.get("use_cuda_graph"):
            gc.collect()  # freeing an earlier engine's graph pool during a capture aborts the process
        self.manager = model.init_continuous_batching(**configs(**options))
        self.seen = Counter()
        self.turns = 0
        self._written = {}
        self.actions = {}
        """By turn of the loop: a function to call before it."""
        self.processor = self.guard = None
        spy(self.manager, "_generation_loop_body", self._turn)
        if OLD_LAYOUT:
            spy(self.manager, "_create_batch_processor", self._zero_cache)

    def guarded(self, **options):
        self.guard = attach(self.manager, **options)
        return self.finish()

    def finish(self):
        for name, tokens in self.prompts.items():
            self.manager.add_request(tokens, request_id=name, streaming=self.streaming)
        self.manager.start()
        self.manager.stop(timeout=50)
        self.outputs = list(self.manager.output_router.output_queue.queue)
        self.results = {output.request_id: output for output in self.outputs if output.is_finished()}
        return self

    @property
    def tokens(self):
        assert [result.error for result in self.results.values() if result.error] == []
        return {name: result.generated_tokens for name, result in self.results.items()}

    def _turn(self, original, processor, **options):
        if action := self.actions.pop(self.turns, None):
            self.synchronized(action)
        self.turns += 1
        return original(processor, **options)

    def _zero_cache(self, original):
        """5.17's warm-up samples from unwritten slots, and a NaN left in them trips a device-side assert."""
        is_new, processor = self.manager.batch_processor is None, original()
        if is_new:
            self.synchronized(
                lambda: [t.zero_() for t in processor.cache.key_cache + processor.cache.value_cache]
            )
        return processor

    def synchronized(self, action):
        wait = torch.get_device_module(self.model.device).synchronize
        wait()
        action()
        wait()

    def watch(self):
        """Build the engine now, and count its paths in `seen`."""
        self.manager.warmup()
        self.processor = processor = self.manager.batch_processor
        spy(processor.cache, "search_prefix_match", self._match)
        spy(processor.cache, "copy_cache" if OLD_LAYOUT else "perform_cache_copy", self._copy)
        spy(processor, "update_batch", self._update)
        spy(processor.scheduler, "add_waiting_request", self._queue)
        spy(processor.inputs_and_outputs, "prepare_batch_tensors", self._prepare)
        spy(processor.inputs_and_outputs, "get_graph", self._graph)
        return self

    def _match(self, original, request_id, tokens):
        length = original(request_id, tokens)
        self.seen.update(hit=length > 0, whole_hit=length == len(tokens))
        return length

    def _copy(self, original, *arguments):
        self.seen["fork"] += OLD_LAYOUT or any(source for source, _ in arguments[0].values())
        return original(*arguments)

    def _update(self, original):
        tables = self.allocators()[0].block_table
        before = {name: table[:] for name, table in tables.items()}
        original()
        self.seen["merge"] += sum(tables.get(name, table) != table for name, table in before.items())

    def _queue(self, original, state):
        in_flight = state.position_offset < self._written.get(state.request_id, 0)
        self.seen.update(
            offload=state.is_cpu_offloaded,
            rollback=state.is_cpu_offloaded and in_flight,
            recompute=state._true_initial_tokens > 0 and not state.is_cpu_offloaded,
        )
        original(state)

    def _prepare(self, original, *arguments, **options):
        original(*arguments, **options)
        for entry in options.get("requests_in_batch", ()):
            self._written[entry.state.request_id] = entry.state.position_offset
            self.seen.update(
                chunk=not entry.has_new_token and not entry.state.num_children,
                empty=entry.query_length == 0,
                overflow=entry.query_length > WINDOW,
                wrap=entry.state.position_offset > 2 * WINDOW,
            )

    def _graph(self, original):
        graph = original()
        self.seen["replay"] += graph is not None
        return graph

    def allocators(self):
        cache = self.manager.batch_processor.cache
        return cache.group_cache_managers if OLD_LAYOUT else list(cache.cache_allocators.values())

    def table(self, request_id):
        return self.allocators()[0].block_table[request_id]

    def row(self, request_id, position, layer, part=1):
        """The stored keys (part 0) or values (1) of a position, found as the engine finds them."""
        cache = self.manager.batch_processor.cache
        if OLD_LAYOUT:
            group, index = cache.layer_index_to_group_indices[layer]
            allocator, views = self.allocators()[group], (cache.key_cache[index], cache.value_cache[index])
        else:
            allocator = cache.layer_to_allocator[layer]
            views = (getattr(allocator, "_latent_token_views", None) or allocator._kv_token_views)[layer]
        return views[part][allocator.get_write_indices(request_id, position, 1)[0]].view(-1)

    def flip(self, *where):
        self.row(*where).view(torch.uint8)[0] ^= 1


def spy_on_inputs(run, change):
    """Lets `change` alter each step's inputs, as the engine has prepared them."""

    def prepare(original, *args, **kwargs):
        inputs = original(*args, **kwargs)
        run.synchronized(lambda: change(inputs))
        return inputs

    spy(run.processor.inputs_and_outputs, "get_model_kwargs", prepare)
