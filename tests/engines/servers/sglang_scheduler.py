"""`python -m sglang.launch_server` with no GPU. It runs in the servers' environment.

The HTTP app, the tokenizer manager and the scheduler's weight updater are SGLang's own. In place of the rest of the
scheduler, a thread answers over the same sockets. Its model counts upwards, and gives as each logprob minus the sum
of squares of the weights that it was sent last, or of the request's adapter.
"""

import os
import runpy
import sys
import threading
import traceback
from array import array
from pathlib import Path
from unittest import mock

import release
import torch
import transformers
import zmq
from safetensors.torch import load_file

release.stand_in_for_absent_packages()
sys.meta_path.insert(0, release.Absent("sglang.srt.multimodal.exact_gpu_image_preprocess"))

# ruff: noqa: E402
from sglang.srt.entrypoints import engine
from sglang.srt.managers import io_struct as io
from sglang.srt.managers.scheduler_components import weight_updater
from sglang.srt.managers.utils import compute_num_reserved_tokens, get_request_length_limits
from sglang.srt.observability.startup_time import build_scheduler_startup_time
from sglang.srt.utils.process_group import init_custom_process_group
from sglang.srt.utils.serialization import MultiprocessingSerializer

NEVER_ENDS = 7
"""A prompt that starts with this token gets two tokens, and then waits for an abort."""
UPDATER_CALLS = {
    io.ReleaseMemoryOccupationReqInput: "release_memory_occupation",
    io.ResumeMemoryOccupationReqInput: "resume_memory_occupation",
    io.UpdateWeightFromDiskReqInput: "update_weights_from_disk",
    io.InitWeightsUpdateGroupReqInput: "init_weights_update_group",
    io.BeginWeightUpdateReqInput: "begin_weight_update",
    io.UpdateWeightsFromDistributedReqInput: "update_weights_from_distributed",
    io.UpdateWeightsFromTensorReqInput: "update_weights_from_tensor",
    io.EndWeightUpdateReqInput: "end_weight_update",
}


class Worker:
    """What the weight updater takes for the worker, its model runner and that one's own updater."""

    device, model = "cpu", torch.nn.Module()

    def __init__(self):
        self.model_runner = self.weight_updater = self
        self.weights = {}

    def weight_update_runners(self):
        return [("target", self)]

    def load_rejection(self, *_, **__):
        return None

    begin_weight_update = end_weight_update = load_rejection

    def update_weights_from_disk(self, folder, *_, **__):
        self.weights = load_file(Path(folder, "model.safetensors"))
        return True, ""

    def deserialize_own_rank(self, by_rank):
        def opened(values, shape, *_):  # the tests' handles hold their tensors' values
            return torch.tensor(values).view(shape)

        with mock.patch("torch.multiprocessing.reductions.rebuild_cuda_tensor", opened):
            return MultiprocessingSerializer.deserialize(by_rank[0])

    def update_weights_from_tensor(self, named_tensors, load_format=None):
        self.weights |= dict(named_tensors)
        return True, ""

    load_weights_from_distributed = update_weights_from_tensor

    def init_weights_update_group(self, asked):
        place = {"world_size": asked.world_size, "rank": asked.rank_offset, "group_name": asked.group_name}
        address = f"tcp://{asked.master_address}:{asked.master_port}"
        self._group = init_custom_process_group(backend=asked.backend, init_method=address, **place)
        return True, ""

    def receive_weights_from_distributed(self, names, dtypes, shapes, **_):
        tensors = [torch.empty(shape, dtype=getattr(torch, kind)) for kind, shape in zip(dtypes, shapes, strict=True)]
        for tensor in tensors:
            self._group.broadcast(tensor, 0).wait()
        return list(zip(names, tensors, strict=True))


class Scheduler:
    def __init__(self, arguments, ports):
        self._arguments, self._ports, self._worker = arguments, ports, Worker()
        self._running, self._adapters = [], {}
        self._model = transformers.AutoConfig.from_pretrained(arguments.model_path)
        with mock.patch.object(weight_updater, "get_parallel"):
            self._updater = weight_updater.SchedulerWeightUpdaterManager(
                tp_worker=self._worker,
                draft_worker=None,
                memory_saver_adapter=mock.Mock(enabled=False),
                flush_cache=lambda **_: not self._running,
                is_fully_idle=lambda **_: not self._running,
                scheduler=mock.Mock(),
            )

    def info(self):
        tokens, reserved = self._arguments.max_total_tokens or 100_000, compute_num_reserved_tokens()
        context = self._arguments.context_length
        total, prompt = get_request_length_limits(context, tokens, dllm_block_size=0, num_reserved_tokens=reserved)
        seconds = dict.fromkeys(("target_load_weight", "draft_load_weight", "kv_cache_allocation", "scheduler_e2e"), 0)
        times = build_scheduler_startup_time(**seconds, target_cuda_graph=None, draft_cuda_graph=None)
        return {
            "max_total_num_tokens": tokens,
            "max_req_len": total,
            "max_req_input_len": prompt,
            "startup_time": times,
        }

    def run(self):
        requests, replies = zmq.Context.instance().socket(zmq.PULL), zmq.Context.instance().socket(zmq.PUSH)
        requests.connect(self._ports.scheduler_input_ipc_name)
        replies.connect(self._ports.tokenizer_ipc_name)
        try:
            while True:
                for reply in self._answer(io.sock_recv(requests)):
                    io.sock_send(replies, reply)
        except Exception:  # the server would wait for ever
            traceback.print_exc()
            os._exit(1)

    def _answer(self, asked):
        match asked:
            case io.TokenizedGenerateReqInput() if asked.input_ids[0] == NEVER_ENDS:
                self._running.append(asked)
            case io.TokenizedGenerateReqInput():
                yield self._output(asked, asked.sampling_params.max_new_tokens, "length")
            case io.AbortReq():
                for each in [each for each in self._running if asked.matches(each.rid)]:
                    self._running.remove(each)
                    yield self._output(each, 2, "abort")
            case io.FlushCacheReqInput():
                yield io.FlushCacheReqOutput(success=not self._running)
            case io.GetInternalStateReq():
                state = {"running": len(self._running), "asleep": sorted(self._updater.offload_tags)}
                yield io.GetInternalStateReqOutput(internal_state=state)
            case io.LoadLoRAAdapterReqInput():
                model, targets = self._arguments.model_path, self._arguments.lora_target_modules
                self._adapters[asked.lora_id] = release.sglang_adapter(model, asked.lora_path, targets)
                yield io.LoRAUpdateOutput(success=True, loaded_adapters={})
            case io.UnloadLoRAAdapterReqInput():
                del self._adapters[asked.lora_id]
                yield io.LoRAUpdateOutput(success=True, loaded_adapters={})
            case _ if type(asked) in UPDATER_CALLS:
                yield getattr(self._updater, UPDATER_CALLS[type(asked)])(asked)

    def _output(self, asked, count, reason):
        assert not self._updater.offload_tags, "a request came while the server was asleep"
        prompt, weights = list(asked.input_ids), self._adapters.get(asked.lora_id, self._worker.weights)
        ids = [(prompt[-1] + 1 + place) % 40 for place in range(count)]
        read = torch.tensor([*prompt, *ids][asked.routed_experts_start_len : -1], dtype=torch.int32)
        routes = (read[:, None, None] + torch.arange(2)).remainder(6).expand(-1, self._model.num_hidden_layers, -1)
        counts = dict.fromkeys(("cached_tokens", "retraction_count", "image_tokens", "audio_tokens", "video_tokens"), 0)
        stats = io.RequestOutputStats(prompt_tokens=len(prompt), cached_tokens_details=None, time_stats=None, **counts)
        given = {
            "rids": [asked.rid],
            "finished_reasons": [{"type": reason}],
            "output_ids_flat": array("q", ids),
            "output_ids_offsets": [0, count],
            "reasoning_tokens": [0],
            "completion_tokens": [count],
            "request_stats": [stats],
            "output_token_logprobs_val": [[-release.sum_of_squares(weights)] * count],
            "output_token_logprobs_idx": [ids],
            "routed_experts": [routes.int().contiguous() if asked.return_routed_experts else None],
        }
        return io.BatchTokenIDOutput(**dict.fromkeys(io.BatchTokenIDOutput.__struct_fields__) | given)


def start_scheduler(arguments, ports, *_, **__):
    scheduler = Scheduler(arguments, ports)
    threading.Thread(target=scheduler.run, daemon=True).start()
    return engine.SchedulerInitResult([scheduler.info()]), []


if __name__ == "__main__":
    with (
        release.sglang_on_gpu(),
        mock.patch.object(engine.Engine, "_launch_scheduler_processes", start_scheduler),
        mock.patch.object(engine.Engine, "_launch_detokenizer_subprocesses", lambda **_: ([], [])),
        mock.patch.object(weight_updater, "control_request_barrier"),
        mock.patch.object(weight_updater, "assert_empty"),
        mock.patch.object(weight_updater, "control_request_all_gather_object", lambda own: [own]),
    ):
        runpy.run_module("sglang.launch_server", run_name="__main__")
