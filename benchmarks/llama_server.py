"""llama.cpp's server as an engine, on a float32 copy of a Llama model that has SmolLM2's tokenizer."""

import asyncio
import socket
import subprocess
import tempfile
import urllib.request
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import aiohttp
import gguf
import tenacity
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from rollwright.extensions import Generation, Request


class LlamaServer:
    """Asks for a group's samples in one call, so that the server reads their prompt once.

    It asks for no logprobs, which spares the server a softmax and a sort for each token. So it can only be timed.
    """

    def __init__(self, model: str, command: Sequence[str], samples: int) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self._url, self._samples = f"http://127.0.0.1:{port}", samples
        self._groups: dict[str | None, asyncio.Task[Any]] = {}
        self._process = subprocess.Popen([*command, "--host", "127.0.0.1", "--port", str(port), "--offline"])
        try:
            self._wait_until_up()
        except BaseException:
            self.close()
            raise

    async def generate(self, request: Request) -> Generation:
        if request.conversation_id not in self._groups:
            settings = {"n_predict": request.sampling.max_new_tokens, "n_cmpl": self._samples, "temperature": 1}
            self._groups[request.conversation_id] = asyncio.create_task(self.complete(request.ids.tolist(), settings))
        ids = (await self._groups[request.conversation_id]).pop()["tokens"]
        reason = "stop" if ids[-1] in request.sampling.stop_ids else "length"
        return Generation(ids, [0.0] * len(ids), [0] * len(ids), reason)

    async def complete(self, ids: list[int], settings: dict[str, Any]) -> Any:
        body = {"prompt": ids, "samplers": ["temperature"], "return_tokens": True, **settings}
        async with aiohttp.request("POST", f"{self._url}/completion", json=body, raise_for_status=True) as reply:
            return await reply.json()

    async def load(self, folder: Path) -> None:
        raise NotImplementedError("It only samples.")

    def close(self) -> None:
        self._process.kill()
        self._process.wait()

    @tenacity.retry(wait=tenacity.wait_fixed(0.2), stop=tenacity.stop_after_delay(60), reraise=True)
    def _wait_until_up(self) -> None:
        urllib.request.urlopen(f"{self._url}/health", timeout=5).close()


def write_gguf(name: str, path: Path) -> None:
    model, tokenizer = AutoModelForCausalLM.from_pretrained(name, dtype="float32"), AutoTokenizer.from_pretrained(name)
    config, file = model.config, gguf.GGUFWriter(path, "llama")
    file.add_block_count(config.num_hidden_layers)
    file.add_context_length(config.max_position_embeddings)
    file.add_embedding_length(config.hidden_size)
    file.add_feed_forward_length(config.intermediate_size)
    file.add_head_count(config.num_attention_heads)
    file.add_head_count_kv(config.num_key_value_heads)
    file.add_layer_norm_rms_eps(config.rms_norm_eps)
    file.add_rope_freq_base(config.rope_parameters["rope_theta"])

    file.add_tokenizer_model("gpt2")
    file.add_tokenizer_pre("smollm")
    file.add_token_list(tokenizer.convert_ids_to_tokens(list(range(config.vocab_size))))
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(file)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for key, parameter in model.named_parameters():
        weight = parameter.detach()
        if key.endswith(("q_proj.weight", "k_proj.weight")):  # its RoPE turns neighbours, and not a head's two halves
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        file.add_tensor(names.get_name(key, try_suffixes=[".weight"]), weight.numpy())
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()


def largest_gap(name: str, server: LlamaServer, messages: list[dict[str, str]]) -> float:
    """Return how far the server's logprobs of a greedy answer lie from those of transformers."""
    prompt = AutoTokenizer.from_pretrained(name).apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    reply = asyncio.run(server.complete(prompt, {"n_predict": 32, "temperature": 0, "n_probs": 1}))
    ids, logprobs = ([token[key] for token in reply["completion_probabilities"]] for key in ("id", "logprob"))
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(name, dtype="float32")(torch.tensor([prompt + ids])).logits
    expected = logits[0, len(prompt) - 1 : -1].log_softmax(-1)[range(len(ids)), ids]
    return float((expected - torch.tensor(logprobs)).abs().max())
