"""An SGLang scheduler whose own event loop a test turns by hand. promises.py describes the interface."""

import contextlib
import functools
import itertools
import json
import multiprocessing
import os
import tempfile
from array import array
from pathlib import Path
from unittest import mock

import torch
import zmq

from promises import PAGE, Answer
from sglang_engine import rank
from sglang_engine.environment import CORES, ON_GPU, OPTIONS
from sglang_engine.rank import overwrite
from sglang_engine.without_a_gpu import stand_ins

_SWEEP = "kvcanary.integrations.sglang._healing._sweep.Sweep"


def _context(stack, make, *args):
    """One that is left to the garbage collector waits for ever to send what no process will take."""
    context = make(*args)
    stack.callback(context.destroy, linger=0)
    return context


class Engine:
    can_retire = False

    def __init__(
        self,
        model,
        mode,
        *,
        scrub=True,
        sweeps=False,
        overlap=True,
        core=CORES[-1],
        environment=None,
        **options,
    ):
        from sglang.srt.server_args import PortArgs, ServerArgs

        defaults = {
            "dtype": "float32",
            "context_length": 512,
            "max_running_requests": 8,
            "page_size": PAGE,
            "max_total_tokens": 64 * PAGE,
            "skip_tokenizer_init": True,
            "disable_overlap_schedule": not overlap,
            "random_seed": 0,
        }
        with contextlib.ExitStack() as stack:
            self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            variables = {
                "KVCANARY": mode,
                "KVCANARY_LOG": str(self.folder / "events.jsonl"),
                # torch's default rendezvous, a TCP store, listens on every interface.
                "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{self.folder}/rendezvous",
                "SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND": core,
            }
            stack.enter_context(mock.patch.dict(os.environ, variables | (environment or {})))
            stack.callback(rank.forget_process_state)
            if not scrub:
                stack.enter_context(mock.patch("kvcanary.engine._rank._default_period", return_value=None))
            # Or the sweep would find what a test has damaged for a request to find.
            self._sweeps = stack.enter_context(mock.patch(f"{_SWEEP}.is_due", return_value=sweeps))
            stack.enter_context(mock.patch("gc.collect"))  # SGLang's calls of it would take most of the time
            stack.enter_context(stand_ins(options))
            arguments = ServerArgs(model_path=model, **OPTIONS | defaults | options)
            arguments.resolve_once()
            arguments.check_server_args()
            ports = PortArgs.init_new(arguments)
            for other in range(1, arguments.tp_size):
                process = multiprocessing.get_context("spawn").Process(
                    target=rank.serve, args=(arguments, ports, other, options)
                )
                process.start()
                stack.callback(lambda process=process: (process.kill(), process.join()))
            with mock.patch("zmq.Context", side_effect=functools.partial(_context, stack, zmq.Context)):
                self.scheduler = rank.make_scheduler(arguments, ports, 0)
            self._inbox, self._outbox = [], []
            self._connect(stack)
            self._stack = stack.pop_all()
        self._serial, self._seeds = itertools.count(), itertools.count()
        self._ids, self._tables, self._owed = {}, {}, {}

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        with self._stack:
            if kind is None:
                self.rest()

    def _connect(self, stack):
        """In the place of the sockets to SGLang's other processes."""

        def receive(_):
            self.scheduler.gracefully_exit = True
            received, self._inbox = self._inbox, []
            return received

        channels = self.scheduler.ipc_channels
        stack.enter_context(
            mock.patch.object(type(self.scheduler.request_receiver), "_pull_raw_reqs", receive)
        )
        for sender in (channels.send_to_tokenizer, channels.send_to_detokenizer):
            sender.send_output = lambda output, *_: self._outbox.append(output)
        self._replies = stack.enter_context(mock.patch.object(type(self.scheduler), "send_control_output"))

    def send(self, message):
        self._inbox.append(message)

    def call(self, message):
        """Returns the scheduler's reply to a control message."""
        self._replies.reset_mock()
        self.send(message)
        self.step()
        return self._replies.call_args.args[0]

    def turn(self):
        """Returns what the scheduler has sent."""
        self.scheduler.gracefully_exit = False
        self.scheduler.run_event_loop()
        sent, self._outbox = self._outbox, []
        return sent

    def rest(self, turns=3):
        """While it is idle, SGLang checks that no slot has been lost."""
        for _ in range(turns):
            self.turn()

    def submit(self, name, tokens, new_tokens, *, extras=None, rid=None, **sampling):
        from sglang.srt.managers.io_struct import TokenizedGenerateReqInput
        from sglang.srt.sampling.sampling_params import SamplingParams

        parameters = SamplingParams(max_new_tokens=new_tokens, **{"temperature": 0} | sampling)
        parameters.normalize(self.scheduler.tokenizer)
        fields = dict.fromkeys(
            ("input_text", "input_embeds", "mm_inputs", "token_type_ids", "token_ids_logprob")
        )
        fields |= {"return_logprob": False, "logprob_start_len": -1, "top_logprobs_num": 0, "stream": True}
        self._ids[name] = rid = f"{rid or next(self._serial)}/{name}"
        self.send(
            TokenizedGenerateReqInput(
                rid=rid, input_ids=array("q", tokens), sampling_params=parameters, **fields | (extras or {})
            )
        )
        self._owed[rid] = answer = Answer()
        answer.logprobs, answer.top_logprobs, answer.prompt_logprobs, answer.ended = [], [], [], False
        return answer

    def step(self, turn=0):
        """One turn, whose outputs go to the Answers that `submit` has given."""
        from sglang.srt.managers.io_struct import AbortReq, BatchTokenIDOutput

        for output in self.turn():
            if isinstance(output, AbortReq):
                self._end(output.rid, output.finished_reason or {"type": "abort"})
            elif isinstance(output, BatchTokenIDOutput):
                for index, rid in enumerate(output.rids):
                    self._take(self._owed[rid], output, index, turn)
                    if output.finished_reasons[index]:
                        self._end(rid, output.finished_reasons[index])
        self._remember_tables()

    def _take(self, answer, output, index, turn):
        start, end = output.output_ids_offsets[index : index + 2]
        answer.tokens += output.output_ids_flat[start:end]
        answer.turns += [turn] * (end - start)
        if output.output_token_logprobs_val:
            answer.logprobs += output.output_token_logprobs_val[index]
            answer.top_logprobs += output.output_top_logprobs_val[index]
        if output.input_token_logprobs_val:
            answer.prompt_logprobs += output.input_token_logprobs_val[index] or []
        if output.request_stats and (stats := output.request_stats[index]):
            answer.cached, answer.image_tokens = stats.cached_tokens, stats.image_tokens
        if output.beam_search_output and (beams := output.beam_search_output[index]):
            answer.beams = beams

    def _end(self, rid, reason):
        answer = self._owed.pop(rid)
        answer.ended, answer.failed = True, reason.get("status_code") == 500
        answer.error = reason.get("message", "")
        answer.aborted = reason["type"] == "abort" and not answer.failed

    def generate(self, prompts, new_tokens, *, stop_token=None, each_turn=None, extras=None, **sampling):
        """`extras` has, by name, more fields of a request, such as its salt."""
        sampling |= {"ignore_eos": True} if stop_token is None else {"stop_token_ids": [stop_token]}
        answers = {
            name: self.submit(name, tokens, new_tokens, extras=(extras or {}).get(name), **sampling)
            for name, tokens in prompts.items()
        }
        for turn in range(2000):
            self.step(turn)
            if not self._owed and not self.scheduler.inflight_steps:
                return answers
            if each_turn:
                each_turn()
        raise AssertionError("the engine makes no progress")

    def request(self, name):
        """If it holds slots."""
        lists = self.scheduler.request_lists().values()
        found = (each for requests in lists for each in requests if each.rid == self._ids[name])
        return next((each for each in found if each.kv.holds_kv), None)

    def _remember_tables(self):
        """On the stream that writes them, and with no wait, which would undo the overlap."""
        window = getattr(
            self.scheduler.tp_worker.model_runner.token_to_kv_pool, "full_to_swa_index_mapping", None
        )
        with torch.cuda.stream(self.scheduler.schedule_stream) if ON_GPU else contextlib.nullcontext():
            for rid in self._owed:
                if request := self.request(name := rid.split("/")[1]):
                    row = self.scheduler.req_to_token_pool.req_to_token[request.kv.req_pool_idx]
                    slots = row[: request.kv.kv_committed_len].clone()
                    self._tables[name] = slots, slots if window is None else window[slots]

    def computed(self, name):
        return request.kv.kv_committed_len if (request := self.request(name)) else 0

    def slot(self, name, position, group=0):
        rank.synchronize()
        return int(self._tables[name][group][position])

    def page(self, name, position, group=0):
        return self.slot(name, position, group) // PAGE

    def overwrite(self, page, *, group=0, rank=0):
        from sglang.srt.managers.io_struct import RpcReqInput

        place = {"page": page, "group": group, "seed": next(self._seeds)}
        if rank == 0:
            return overwrite(self.scheduler, **place)
        return self.send(
            RpcReqInput(method="save_sharded_model", parameters={"target": rank, "place": place})
        )

    def spoil_row(self, page, *, group=0):
        self.spoil_slot((page + 1) * PAGE - 1, group)

    def spoil_slot(self, slot, group=0):
        rank.spoil_row(self.scheduler, slot, group)

    def abort(self, name):
        from sglang.srt.managers.io_struct import AbortReq

        self.send(AbortReq(rid=self._ids[name]))

    def sweep(self, turns=None):
        """Idles to the end of a round, or for so many turns. Returns the bytes that each has checked."""
        self.rest()
        if not (guard := getattr(self.scheduler, "kvcanary", None)):
            return []
        self._sweeps.return_value, checked = True, [self.stats().bytes_checked]
        for _ in range(turns or 1000):
            self.turn()
            checked.append(self.stats().bytes_checked)
            if turns is None and guard._sweep._round is None:
                break
        self._sweeps.return_value = False
        return [after - before for before, after in itertools.pairwise(checked)]

    def flush(self):
        from sglang.srt.managers.io_struct import FlushCacheReqInput

        self.rest()
        assert self.call(FlushCacheReqInput()).success

    def adapter(self, name):
        known = self.scheduler.tp_worker.model_runner.lora_manager.lora_refs.values()
        return next(each.lora_id for each in known if each.lora_name == name)

    def break_guard(self):
        return mock.patch("kvcanary.engine._rank.RankGuard.begin", side_effect=ZeroDivisionError("ours"))

    def stats(self):
        return self.scheduler.kvcanary.findings.stats()

    def events(self, kind):
        lines = map(json.loads, (self.folder / "events.jsonl").read_text().splitlines())
        return [line for line in lines if line["event"] == kind]
